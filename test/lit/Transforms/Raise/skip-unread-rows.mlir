// RUN: memopt-opt %s --split-input-file --memopt-skip-unread-rows | FileCheck %s

// The product runs on token 3 of each row of the batch. The residual has two
// readers, so it stays whole. The scale is repeated less, and not sliced.
// CHECK-LABEL: @one_token
// CHECK: graph.map exp {{.*}} -> tensor<2x8x4xf32>
// CHECK: graph.slice {{.*}} start = 3 : i64} : (tensor<2x1x8x1x4xf32>)
// CHECK: graph.matmul {{.*}} -> tensor<2x4xf32>
// CHECK: graph.broadcast {{.*}} -> tensor<2x1x4xf32>
// CHECK-NOT: graph.slice
// CHECK: %[[TOKEN:.*]] = graph.map mul {{.*}} -> tensor<2x1x4xf32>
// CHECK-NEXT: graph.output "token" %[[TOKEN]]
!all = tensor<2x8x4xf32>
graph.variable trained @w : tensor<4x4xf32>
graph.variable trained @scale : tensor<1x1x4xf32>
graph.entry @one_token {
  %x = graph.input "x" : !all
  %w = graph.read @w : tensor<4x4xf32>
  %scale = graph.read @scale : tensor<1x1x4xf32>
  %residual = graph.map exp %x : (!all) -> !all
  %rows = graph.reshape %residual : (!all) -> tensor<16x4xf32>
  %product = graph.matmul %rows, %w : (tensor<16x4xf32>, tensor<4x4xf32>) -> tensor<16x4xf32>
  %tokens = graph.reshape %product : (tensor<16x4xf32>) -> !all
  %scales = graph.broadcast %scale : (tensor<1x1x4xf32>) -> !all
  %scaled = graph.map mul %tokens, %scales : (!all, !all) -> !all
  %token = graph.slice %scaled {axis = 1, start = 3} : (!all) -> tensor<2x1x4xf32>
  graph.output "token" %token : tensor<2x1x4xf32>
  graph.output "residual" %residual : !all
}

// -----

// A softmax needs its whole row, two slices need more than either, and a
// product's columns would slice its weight.
// CHECK-LABEL: @whole
// CHECK: graph.softmax {{.*}} -> tensor<4x4xf32>
// CHECK: graph.map exp {{.*}} -> tensor<4x4xf32>
// CHECK: graph.matmul {{.*}} -> tensor<4x4xf32>
!all = tensor<4x4xf32>
!half = tensor<4x2xf32>
graph.variable trained @w : !all
graph.entry @whole {
  %x = graph.input "x" : !all
  %w = graph.read @w : !all
  %shares = graph.softmax %x : (!all) -> !all
  %a = graph.slice %shares {axis = 1, start = 0} : (!all) -> !half
  %powers = graph.map exp %x : (!all) -> !all
  %b = graph.slice %powers {axis = 1, start = 0} : (!all) -> !half
  %c = graph.slice %powers {axis = 1, start = 2} : (!all) -> !half
  %product = graph.matmul %x, %w : (!all, !all) -> !all
  %d = graph.slice %product {axis = 1, start = 0} : (!all) -> !half
  graph.output "a" %a : !half
  graph.output "b" %b : !half
  graph.output "c" %c : !half
  graph.output "d" %d : !half
}
