// RUN: memopt-opt %s --memopt-decompose-composites | FileCheck %s

// A product of depth 1 is computed in f32 and rounded once. A deeper one stays.
// CHECK-LABEL: graph.entry @main
// CHECK-NOT: graph.matmul
// CHECK: graph.map mul {{.*}} -> tensor<6x4xf32>
// CHECK: graph.map add {{.*}} -> tensor<6x4xf32>
// CHECK: graph.matmul {{.*}} (tensor<6x4xbf16>, tensor<4x4xbf16>)
graph.entry @main {
  %column = graph.input "column" : tensor<6x1xbf16>
  %row = graph.input "row" : tensor<1x4xbf16>
  %bias = graph.input "bias" : tensor<4xbf16>
  %square = graph.input "square" : tensor<4x4xbf16>
  %outer = graph.matmul %column, %row, %bias : (tensor<6x1xbf16>, tensor<1x4xbf16>, tensor<4xbf16>) -> tensor<6x4xbf16>
  %result = graph.matmul %outer, %square : (tensor<6x4xbf16>, tensor<4x4xbf16>) -> tensor<6x4xbf16>
  graph.output "result" %result : tensor<6x4xbf16>
}
