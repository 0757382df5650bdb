// RUN: memopt-opt %s --memopt-simplify-graph | FileCheck %s

// 0 <= position always holds, so only the key mask is left, and the selection
// runs before the broadcast over queries.
// CHECK-NOT: graph.map
// CHECK: %[[BIAS:.*]] = graph.map select {{.*}} -> tensor<1x8xf32>
// CHECK-NEXT: graph.broadcast %[[BIAS]]
!test = tensor<8x8xi1>
!bias = tensor<8x8xf32>
graph.entry @main {
  %keys = graph.input "keys" : tensor<1x8xi1>
  %spread = graph.broadcast %keys : (tensor<1x8xi1>) -> !test
  %positions = graph.iota : tensor<8x8xi64>
  %zero = graph.constant dense<0> : tensor<8x8xi64>
  %always = graph.map le %zero, %positions : (tensor<8x8xi64>, tensor<8x8xi64>) -> !test
  %both = graph.map and %always, %spread : (!test, !test) -> !test
  %open = graph.constant dense<0.0> : !bias
  %shut = graph.constant dense<-1.0e38> : !bias
  %bias = graph.map select %both, %open, %shut : (!test, !bias, !bias) -> !bias
  graph.output "bias" %bias : !bias
}
