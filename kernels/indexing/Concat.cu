// One thread copies one pack, which lies within one input.
INLINE void concat(const Arguments &arguments) {
  if (globalThread() * kWidth >= shorten(arguments, kCount))
    return;
  const Index position = globalThread() * kWidth;
  decltype(widen(Result::Element())) values[kWidth];
  loadPart(values, arguments, position / Index{kSpan}, position % Index{kSpan});
  storePack(Result::at(arguments) + position, values);
}
