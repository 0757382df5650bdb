// RUN: memopt-opt %s --memopt-join-thin-products | FileCheck %s

!x = tensor<32x64xbf16>
!w = tensor<64x8xbf16>
!thin = tensor<32x8xbf16>
!flat = tensor<8x32xbf16>
!sum = tensor<8x64xbf16>
graph.variable frozen @first : !w
graph.variable frozen @second : !w

// CHECK-LABEL: @forward
// CHECK: graph.concat
// CHECK-NEXT: graph.matmul {{.*}} -> tensor<32x16xbf16>
// CHECK-NOT: graph.matmul
graph.entry @forward {
  %x = graph.input "x" : !x
  %first = graph.read @first : !w
  %a = graph.matmul %x, %first : (!x, !w) -> !thin
  %second = graph.read @second : !w
  %b = graph.matmul %x, %second : (!x, !w) -> !thin
  graph.output "a" %a : !thin
  graph.output "b" %b : !thin
}

// CHECK-LABEL: @gradients
// CHECK: graph.matmul {{.*}} -> tensor<16x64xbf16>
// CHECK-NOT: graph.matmul
graph.entry @gradients {
  %x = graph.input "x" : !x
  %first = graph.input "first" : !flat
  %second = graph.input "second" : !flat
  %a = graph.matmul %first, %x : (!flat, !x) -> !sum
  %b = graph.matmul %second, %x : (!flat, !x) -> !sum
  graph.output "a" %a : !sum
  graph.output "b" %b : !sum
}

// The second product needs the first.
// CHECK-LABEL: @chain
// CHECK-NOT: graph.concat
graph.entry @chain {
  %x = graph.input "x" : tensor<64x64xbf16>
  %first = graph.input "first" : !sum
  %a = graph.matmul %first, %x : (!sum, tensor<64x64xbf16>) -> !sum
  %b = graph.matmul %a, %x : (!sum, tensor<64x64xbf16>) -> !sum
  graph.output "b" %b : !sum
}
