// RUN: memopt-opt %s --memopt-select-parameters=freeze=low --memopt-prune-gradients | FileCheck %s

// A training step written by hand, with momentum. Freezing the lower layer
// removes its state, its update, and the backward work below the upper one.
// CHECK-NOT: low_momentum
// CHECK: graph.variable optimizer @high_momentum
// CHECK-COUNT-3: graph.matmul
// CHECK-NOT: graph.matmul
// CHECK: graph.assign @high_momentum
// CHECK: graph.assign @high,
// CHECK-NOT: graph.matmul
// CHECK-NOT: graph.assign
!m = tensor<4x4xf32>
graph.variable trained @low : !m
graph.variable trained @high : !m
graph.variable optimizer @low_momentum : !m
graph.variable optimizer @high_momentum : !m
graph.entry @train {
  %x = graph.input "x" : !m
  %low = graph.read @low : !m
  %high = graph.read @high : !m
  %hidden = graph.matmul %x, %low : (!m, !m) -> !m
  %y = graph.matmul %hidden, %high : (!m, !m) -> !m
  graph.output "y" %y : !m

  %hidden_t = graph.transpose %hidden {permutation = array<i64: 1, 0>} : (!m) -> !m
  %high_gradient = graph.matmul %hidden_t, %y : (!m, !m) -> !m
  %high_t = graph.transpose %high {permutation = array<i64: 1, 0>} : (!m) -> !m
  %hidden_gradient = graph.matmul %y, %high_t : (!m, !m) -> !m
  %x_t = graph.transpose %x {permutation = array<i64: 1, 0>} : (!m) -> !m
  %low_gradient = graph.matmul %x_t, %hidden_gradient : (!m, !m) -> !m

  %high_before = graph.read @high_momentum : !m
  %high_step = graph.map add %high_before, %high_gradient : (!m, !m) -> !m
  graph.assign @high_momentum, %high_step : !m
  %high_after = graph.map sub %high, %high_step : (!m, !m) -> !m
  graph.assign @high, %high_after : !m

  %low_before = graph.read @low_momentum : !m
  %low_step = graph.map add %low_before, %low_gradient : (!m, !m) -> !m
  graph.assign @low_momentum, %low_step : !m
  %low_after = graph.map sub %low, %low_step : (!m, !m) -> !m
  graph.assign @low, %low_after : !m
  graph.gradient @low, %low_gradient : !m
}
