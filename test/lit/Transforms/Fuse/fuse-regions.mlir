// RUN: memopt-opt %s --memopt-fuse-regions | FileCheck %s

!x = tensor<128x8xf32>

// A row reduction, its broadcast and a sum down the columns are one kernel. The
// bf16 value is never stored, but is still rounded. A second kernel adds up the
// 16 parts of the column sum.
// CHECK-LABEL: @reductions
// CHECK: graph.fused %{{.*}} attributes {columns = 8 : i64, parts = 16 : i64, rows = 128 : i64} : (tensor<128x8xf32>) -> (tensor<128x8xf32>, tensor<16x8xf32>)
// CHECK: math.exp
// CHECK-NEXT: graph.round %{{.*}} to bf16
// CHECK-NEXT: graph.row_reduce sum
// CHECK-NEXT: arith.divf
// CHECK-NEXT: graph.column_sum
// CHECK: graph.fused {{.*}} (tensor<16x8xf32>) -> tensor<1x8xf32>
// CHECK-NOT: graph.fused
graph.entry @reductions {
  %x = graph.input "x" : !x
  %a = graph.map exp %x : (!x) -> tensor<128x8xbf16>
  %b = graph.reduce sum %a : (tensor<128x8xbf16>) -> tensor<128x1xf32>
  %c = graph.broadcast %b : (tensor<128x1xf32>) -> !x
  %d = graph.map div %a, %c : (tensor<128x8xbf16>, !x) -> !x
  %e = graph.reduce sum %d : (!x) -> tensor<1x8xf32>
  graph.output "d" %d : !x
  graph.output "e" %e : tensor<1x8xf32>
}

// Once the product needs exp, nothing joins it: tanh would be stored early.
// CHECK-LABEL: @closed
// CHECK: math.exp
// CHECK-NEXT: graph.yield
// CHECK: graph.matmul
// CHECK: math.tanh
// CHECK-NEXT: arith.addf
!m = tensor<4x4xf32>
graph.entry @closed {
  %x = graph.input "x" : !m
  %a = graph.map exp %x : (!m) -> !m
  %b = graph.matmul %a, %a : (!m, !m) -> !m
  %c = graph.map tanh %a : (!m) -> !m
  %d = graph.map add %b, %c : (!m, !m) -> !m
  graph.output "d" %d : !m
}

// A transposed read needs another thread's result, so it starts a new kernel.
// CHECK-LABEL: @transposed
// CHECK: graph.fused
// CHECK: graph.transpose
// CHECK-NEXT: graph.fused
graph.entry @transposed {
  %x = graph.input "x" : !m
  %a = graph.map exp %x : (!m) -> !m
  %b = graph.transpose %a {permutation = array<i64: 1, 0>} : (!m) -> !m
  %c = graph.map add %a, %b : (!m, !m) -> !m
  graph.output "c" %c : !m
}
