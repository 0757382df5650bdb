// RUN: memopt-opt %s --memopt-derive-entries --memopt-differentiate-loss --memopt-split-batch=count=4 | FileCheck %s

// The labels are counted before the loop, so each turn divides by the count of
// the whole batch. The loop gives two sums: the loss and the weight's gradient.
// CHECK-LABEL: graph.entry @train
// CHECK: graph.reduce sum {{.*}} (tensor<8xf32>)
// CHECK: graph.loop over batch {{.*}} {count = 4 : i64, sums = 2 : i64}
// CHECK: graph.matmul {{.*}} -> tensor<2x5xf32>
// CHECK: graph.cross_entropy
// CHECK: graph.matmul {{.*}} -> tensor<3x5xf32>
// CHECK: graph.next
// CHECK: graph.mean_loss
// CHECK-LABEL: graph.entry @evaluate
graph.variable trained @w : tensor<3x5xf32>
graph.entry @main {
  %x = graph.input "x" : tensor<8x3xf32>
  %labels = graph.input "labels" : tensor<8xi64>
  %weights = graph.input "weights" : tensor<8xf32>
  %w = graph.read @w : tensor<3x5xf32>
  %counts = graph.reduce sum %weights : (tensor<8xf32>) -> tensor<1xf32>
  %count = graph.reshape %counts : (tensor<1xf32>) -> tensor<f32>
  %logits = graph.matmul %x, %w : (tensor<8x3xf32>, tensor<3x5xf32>) -> tensor<8x5xf32>
  %losses = graph.cross_entropy %logits, %labels {ignored = -100} : (tensor<8x5xf32>, tensor<8xi64>) -> tensor<8xf32>
  %totals = graph.reduce sum %losses : (tensor<8xf32>) -> tensor<1xf32>
  %total = graph.reshape %totals : (tensor<1xf32>) -> tensor<f32>
  %loss = graph.mean_loss %total, %count : (tensor<f32>, tensor<f32>) -> tensor<f32>
  graph.output "loss" %loss : tensor<f32>
}
