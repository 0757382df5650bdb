// RUN: memopt-opt %s --memopt-set-target=target=cpu -o %t
// RUN: memopt-opt %t --memopt-schedule-kernels=budget=1000000 | FileCheck %s --check-prefix=ROOMY
// RUN: memopt-opt %t --memopt-schedule-kernels=budget=40000 --memopt-share-buffers --memopt-verify-plan | FileCheck %s --check-prefix=TIGHT

// A square takes 16 KiB. Three are live at once, unless %a is dropped after its
// first use and made again from the small input.
// ROOMY-NOT: recomputed
// TIGHT: memopt.arena_bytes = 33024
// TIGHT-COUNT-4: exec.launch "matmul"
// TIGHT: exec.launch "matmul" {{.*}}recomputed
// TIGHT: exec.launch "matmul"
// TIGHT-NOT: recomputed
!column = tensor<64x1xf32>
!row = tensor<1x64xf32>
!square = tensor<64x64xf32>
graph.entry @main {
  %x = graph.input "x" : !column
  %t = graph.reshape %x : (!column) -> !row
  %a = graph.matmul %x, %t : (!column, !row) -> !square
  %b = graph.matmul %a, %a : (!square, !square) -> !square
  %c = graph.matmul %b, %b : (!square, !square) -> !square
  %d = graph.matmul %c, %x : (!square, !column) -> !column
  %e = graph.matmul %a, %d : (!square, !column) -> !column
  graph.output "e" %e : !column
}
