// One warp scans one row, 32 elements at a time.
INLINE void cumsum(const Arguments &arguments) {
  const u64 row = globalThread() / 32;
  const int lane = threadIdx.x % 32;
  if (row >= kRows)
    return;
  decltype(widen(Result::Element())) carry = 0;
  for (i64 first = 0; first < kColumns; first += 32) {
    const i64 step = first + lane;
    const i64 at = row * kColumns + (kReverse ? kColumns - 1 - step : step);
    decltype(carry) sum = step < kColumns ? widen(Input::at(arguments)[at]) : 0;
  UNROLL for (int distance = 1; distance < 32; distance *= 2) {
      const auto earlier = __shfl_up_sync(kWholeWarp, sum, distance);
      sum += lane >= distance ? earlier : 0;
    }
    sum += carry;
    if (step < kColumns)
      narrow(Result::at(arguments)[at], sum);
    carry = __shfl_sync(kWholeWarp, sum, 31);
  }
}
