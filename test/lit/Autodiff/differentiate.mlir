// RUN: memopt-opt %s --split-input-file --verify-diagnostics --memopt-differentiate-loss | FileCheck %s

// The frozen weight and the input get no gradient, so there is one backward
// product. It is laid out as the weight, which the forward pass transposes.
// A parameter that the loss does not read is frozen.
// CHECK: graph.variable frozen @unread
// CHECK: graph.output
// CHECK: %[[G:.*]] = graph.matmul {{.*}} -> tensor<3x4xf32>
// CHECK-NEXT: graph.gradient @w, %[[G]]
// CHECK-NEXT: }
graph.variable frozen @base : tensor<4x4xf32>
graph.variable trained @w : tensor<3x4xf32>
graph.variable trained @unread : tensor<2xf32>
graph.entry @train {
  %x = graph.input "x" : tensor<2x4xf32>
  %base = graph.read @base : tensor<4x4xf32>
  %w = graph.read @w : tensor<3x4xf32>
  %h = graph.matmul %x, %base : (tensor<2x4xf32>, tensor<4x4xf32>) -> tensor<2x4xf32>
  %t = graph.transpose %w {permutation = array<i64: 1, 0>} : (tensor<3x4xf32>) -> tensor<4x3xf32>
  %y = graph.matmul %h, %t : (tensor<2x4xf32>, tensor<4x3xf32>) -> tensor<2x3xf32>
  %s = graph.reduce sum %y : (tensor<2x3xf32>) -> tensor<1x1xf32>
  %loss = graph.reshape %s : (tensor<1x1xf32>) -> tensor<f32>
  graph.output "loss" %loss : tensor<f32>
}

// -----

// A weight that is read twice gets one gradient, the sum.
// CHECK-LABEL: trained @tied
// CHECK: %[[SUM:.*]] = graph.map add
// CHECK-NEXT: graph.gradient @tied, %[[SUM]]
graph.variable trained @tied : tensor<f32>
graph.entry @train {
  %a = graph.read @tied : tensor<f32>
  %b = graph.read @tied : tensor<f32>
  %loss = graph.map mul %a, %b : (tensor<f32>, tensor<f32>) -> tensor<f32>
  graph.output "loss" %loss : tensor<f32>
}

// -----

graph.variable trained @w : tensor<4xf32>
graph.entry @train {
  %w = graph.read @w : tensor<4xf32>
  // expected-error @+1 {{has no gradient rule}}
  %loss = graph.squared_norm %w : (tensor<4xf32>) -> tensor<f32>
  graph.output "loss" %loss : tensor<f32>
}

// -----

// The gradients of slices that do not overlap are joined once, with zeros
// between them.
// CHECK-LABEL: trained @fused
// CHECK: %[[WHOLE:.*]] = graph.concat {{.*}} : (tensor<2xf32>, tensor<1xf32>, tensor<2xf32>) -> tensor<5xf32>
// CHECK-NEXT: graph.gradient @fused, %[[WHOLE]]
graph.variable trained @fused : tensor<5xf32>
graph.entry @train {
  %w = graph.read @fused : tensor<5xf32>
  %gate = graph.slice %w {axis = 0, start = 0} : (tensor<5xf32>) -> tensor<2xf32>
  %up = graph.slice %w {axis = 0, start = 3} : (tensor<5xf32>) -> tensor<2xf32>
  %y = graph.map mul %gate, %up : (tensor<2xf32>, tensor<2xf32>) -> tensor<2xf32>
  %s = graph.reduce sum %y : (tensor<2xf32>) -> tensor<1xf32>
  %loss = graph.reshape %s : (tensor<1xf32>) -> tensor<f32>
  graph.output "loss" %loss : tensor<f32>
}
