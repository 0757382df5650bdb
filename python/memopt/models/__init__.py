"""Pretrained models and modules, and their export."""
