// RUN: memopt-opt %s --split-input-file --memopt-fuse-regions --memopt-merge-small-kernels | FileCheck %s

// The second rounding moves up to the first, since its operand is there. The
// first negation moves down to the second, since nothing needs it before.
// CHECK-LABEL: @both_ways
// CHECK: graph.fused {{.*}} -> (tensor<4x4xbf16>, tensor<4x4xbf16>)
// CHECK: graph.matmul
// CHECK-NEXT: graph.matmul
// CHECK-NEXT: graph.fused {{.*}} -> (tensor<2x4xbf16>, tensor<2x4xbf16>)
!wide = tensor<4x4xf32>
!narrow = tensor<4x4xbf16>
!rows = tensor<2x4xbf16>
graph.entry @both_ways {
  %x = graph.input "x" : !rows
  %a = graph.input "a" : !wide
  %b = graph.input "b" : !wide
  %c = graph.map copy %a : (!wide) -> !narrow
  %first = graph.matmul %x, %c : (!rows, !narrow) -> !rows
  %p = graph.map neg %first : (!rows) -> !rows
  %d = graph.map copy %b : (!wide) -> !narrow
  %second = graph.matmul %first, %d : (!rows, !narrow) -> !rows
  %q = graph.map neg %second : (!rows) -> !rows
  graph.output "p" %p : !rows
  graph.output "q" %q : !rows
}

// -----

// The product lies between the first two. The last two would hold 4 MiB.
// CHECK-LABEL: @apart
// CHECK-COUNT-4: graph.fused
!small = tensor<4x4xf32>
!large = tensor<512x512xf32>
graph.entry @apart {
  %x = graph.input "x" : !small
  %y = graph.input "y" : !large
  %z = graph.input "z" : !large
  %a = graph.map neg %x : (!small) -> !small
  %b = graph.matmul %a, %a : (!small, !small) -> !small
  %c = graph.map neg %b : (!small) -> !small
  %d = graph.map neg %y : (!large) -> !large
  %e = graph.map neg %z : (!large) -> !large
  graph.output "c" %c : !small
  graph.output "d" %d : !large
  graph.output "e" %e : !large
}

// -----

// The reader of the variable must stay before the product that overwrites it.
// CHECK-LABEL: @overwritten
// CHECK: graph.fused
// CHECK: graph.matmul
// CHECK: graph.fused
!small = tensor<4x4xf32>
graph.variable trained @w : !small
graph.entry @overwritten {
  %x = graph.input "x" : !small
  %w = graph.read @w : !small
  %old = graph.map neg %w : (!small) -> !small
  %new = graph.matmul %x, %x : (!small, !small) -> !small
  %other = graph.matmul %x, %x : (!small, !small) -> !small
  %late = graph.map neg %other : (!small) -> !small
  graph.assign @w, %new : !small
  graph.output "old" %old : !small
  graph.output "late" %late : !small
}
