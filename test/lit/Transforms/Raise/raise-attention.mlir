// RUN: memopt-opt %s --memopt-raise-attention --memopt-simplify-graph | FileCheck %s

!q = tensor<2x6x4xf32>
!k = tensor<2x4x6xf32>
!s = tensor<2x6x6xf32>
!test = tensor<2x6x6xi1>
!index = tensor<2x6x6xi64>

// A mask of causality and padding becomes a flag and one number per key.
// CHECK-LABEL: @factored
// CHECK-NOT: graph.map le
// CHECK: graph.map select {{.*}} -> tensor<2x1x6xf32>
// CHECK: graph.attention {{.*}} bias {{.*}} random {{.*}} {causal, dropout = 2.500000e-01 : f64, scale = 5.000000e-01 : f64}
graph.entry @factored {
  %q = graph.input "q" : !q
  %k = graph.input "k" : !k
  %padding = graph.input "padding" : tensor<2x1x6xi1>
  %keys = graph.iota : tensor<1x1x6xi64>
  %queries = graph.iota : tensor<1x6x1xi64>
  %key = graph.broadcast %keys : (tensor<1x1x6xi64>) -> !index
  %query = graph.broadcast %queries : (tensor<1x6x1xi64>) -> !index
  %earlier = graph.map le %key, %query : (!index, !index) -> !test
  %real = graph.broadcast %padding : (tensor<2x1x6xi1>) -> !test
  %visible = graph.map and %earlier, %real : (!test, !test) -> !test
  %two = graph.constant dense<2.0> : !s
  %hidden = graph.constant dense<-3.0e38> : !s
  %index = graph.iota : !index
  %a = graph.matmul %q, %k : (!q, !k) -> !s
  %b = graph.map div %a, %two : (!s, !s) -> !s
  %c = graph.map select %visible, %b, %hidden : (!test, !s, !s) -> !s
  %d = graph.softmax %c : (!s) -> !s
  %e = graph.dropout %d, %index {ratio = 0.25, stream = 0} : (!s, !index) -> !s
  %y = graph.matmul %e, %q : (!s, !q) -> !q
  graph.output "y" %y : !q
}

// The op has no gradient for a bias, so one that is trained stays as it is.
// CHECK-LABEL: @trained_bias
// CHECK: graph.softmax
graph.variable trained @bias : !s
graph.entry @trained_bias {
  %q = graph.input "q" : !q
  %k = graph.input "k" : !k
  %bias = graph.read @bias : !s
  %a = graph.matmul %q, %k : (!q, !k) -> !s
  %b = graph.map add %a, %bias : (!s, !s) -> !s
  %c = graph.softmax %b : (!s) -> !s
  %y = graph.matmul %c, %q : (!s, !q) -> !q
  graph.output "y" %y : !q
}
