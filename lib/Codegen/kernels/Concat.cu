KERNEL NAME_concat(Arguments arguments) {
  const u64 position = globalThread();
  if (position < kCount)
    copyElement(Result::at(arguments)[position], arguments, position / kSpan,
                position % kSpan);
}
