// RUN: memopt-opt %s --memopt-choose-layouts | FileCheck %s

// The transposes between the two pools cancel. The scale is transposed before
// it is repeated, and the channels are joined along the last axis.
// CHECK: graph.pool
// CHECK-NOT: graph.transpose
// CHECK: graph.broadcast {{.*}} -> tensor<2x6x4xf32>
// CHECK: graph.map mul {{.*}} -> tensor<2x6x4xf32>
// CHECK: graph.slice {{.*}} {axis = 2 : i64, start = 1 : i64}
// CHECK: %[[JOINED:.*]] = graph.concat {{.*}} {axis = 2 : i64}
// CHECK-NEXT: graph.pool %[[JOINED]]
// What comes from no such op stays as it is.
// CHECK: graph.transpose
// CHECK-NEXT: graph.map relu {{.*}} -> tensor<2x4x6xf32>
!last = tensor<2x6x4xf32>
!second = tensor<2x4x6xf32>
graph.entry @main {
  %x = graph.input "x" : !last
  %scale = graph.input "scale" : tensor<1x4x1xf32>
  %a = graph.pool %x {window = array<i64: 1>, strides = array<i64: 1>, dilations = array<i64: 1>, padding = array<i64: 0>} : (!last) -> !last
  %b = graph.transpose %a {permutation = array<i64: 0, 2, 1>} : (!last) -> !second
  %scales = graph.broadcast %scale : (tensor<1x4x1xf32>) -> !second
  %c = graph.map mul %b, %scales : (!second, !second) -> !second
  %d = graph.slice %c {axis = 1, start = 1} : (!second) -> tensor<2x3x6xf32>
  %e = graph.concat %d, %b {axis = 1} : (tensor<2x3x6xf32>, !second) -> tensor<2x7x6xf32>
  %f = graph.transpose %e {permutation = array<i64: 0, 2, 1>} : (tensor<2x7x6xf32>) -> tensor<2x6x7xf32>
  %g = graph.pool %f {window = array<i64: 1>, strides = array<i64: 1>, dilations = array<i64: 1>, padding = array<i64: 0>} : (tensor<2x6x7xf32>) -> tensor<2x6x7xf32>
  graph.output "image" %g : tensor<2x6x7xf32>
  %h = graph.transpose %x {permutation = array<i64: 0, 2, 1>} : (!last) -> !second
  %i = graph.map relu %h : (!second) -> !second
  graph.output "other" %i : !second
}
