"""What random weights need in a mixture of experts."""

import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

# Without it, attention's average over the row soon outweighs each token's own embedding, and then
# all tokens choose the same few experts.
EMBEDDING_SCALE = 400
MXFP4_BLOCK = 32
# It stands for 1/128, which gives random codes a deviation of 0.023.
MXFP4_SCALE = 120


def find_stacks(model):
    """By name, the weights that have a matrix for each expert."""
    return {
        name: weight
        for name, weight in model.named_parameters()
        if weight.dim() == 3 and name.rpartition(".")[0].endswith(".experts")
    }


def name_embedding(model):
    table = model.get_input_embeddings().weight
    return next(name for name, weight in model.named_parameters() if weight is table)


def scale_embeddings(model):
    """In the model and not its weights, since memopt-run draws those itself."""
    model.get_input_embeddings().register_forward_hook(lambda _, __, rows: rows * EMBEDDING_SCALE)
    return model


def shape_mxfp4(stack):
    """That of its codes, as gpt-oss has them. The scales lack the last axis."""
    count, inputs, outputs = stack.shape
    return (count, outputs, inputs // MXFP4_BLOCK, MXFP4_BLOCK // 2)


def draw_mxfp4(model):
    """Gives the experts the values of random codes, and returns the model's checkpoint."""
    state = model.state_dict()
    for name, stack in find_stacks(model).items():
        codes = torch.randint(256, shape_mxfp4(stack), dtype=torch.uint8, device=stack.device)
        scales = codes.new_full(codes.shape[:-1], MXFP4_SCALE)
        state.pop(name).copy_(convert_moe_packed_tensors(codes, scales))
        state |= {f"{name}_blocks": codes, f"{name}_scales": scales}
    return state


def describe_routing(model, take_step):
    """Returns the step's result, and a remark on the layer that spreads its tokens least."""
    loads = []

    def count(layer, arguments):
        tokens = arguments[1].flatten().bincount(minlength=layer.num_experts)
        loads.append(float(tokens.max() / tokens.float().mean()))

    layers = [each for each in model.modules() if hasattr(each, "is_transposed")]
    hooks = [layer.register_forward_pre_hook(count) for layer in layers]
    result = take_step()
    for hook in hooks:
        hook.remove()
    return result, f"the busiest expert gets {max(loads):.1f} times its share"
