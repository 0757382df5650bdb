// RUN: memopt-opt %s --memopt-set-target=target=cpu --memopt-fuse-regions --memopt-share-buffers --memopt-verify-plan | FileCheck %s
// RUN: memopt-opt %s --memopt-set-target=target=cpu --memopt-fuse-regions --memopt-share-buffers=share=false --memopt-verify-plan | FileCheck %s --check-prefix=APART

// Every tensor takes 256 bytes, and the transient region starts after @w.
// APART: memopt.arena_bytes = 1792
// CHECK: memopt.arena_bytes = 1024 : i64, memopt.persistent_bytes = 256
!m = tensor<8x8xf32>
graph.variable trained @w : !m
graph.entry @main {
  // CHECK: exec.buffer "activations" at [[X:[0-9]+]]
  %x = graph.input "x" : !m
  %w = graph.read @w : !m
  // A product never overwrites its factors.
  // CHECK: exec.buffer "weights" at 0 of @w
  // CHECK-NOT: at [[X]]
  // CHECK: exec.buffer "activations" at [[A:[0-9]+]]
  %a = graph.matmul %x, %w : (!m, !m) -> !m
  // A fused kernel overwrites the operand that it is the last to read.
  // CHECK: exec.buffer "activations" at [[A]]
  %b = graph.map exp %a : (!m) -> !m
  // The input is dead, so its place is free.
  // CHECK: exec.buffer "activations" at [[X]]
  %c = graph.matmul %b, %w : (!m, !m) -> !m
  // The view keeps %b alive, so the third place is needed.
  // CHECK: exec.buffer "activations" at 768
  %late = graph.transpose %b {permutation = array<i64: 1, 0>} : (!m) -> !m
  %d = graph.matmul %c, %c : (!m, !m) -> !m
  // CHECK: exec.buffer "activations" at [[X]]
  %e = graph.matmul %d, %late : (!m, !m) -> !m
  // An update is computed straight into its variable.
  // CHECK: exec.buffer "weights" at 0 of @w
  %new = graph.map sub %w, %e : (!m, !m) -> !m
  graph.assign @w, %new : !m
}
