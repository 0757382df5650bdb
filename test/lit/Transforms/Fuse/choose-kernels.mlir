// RUN: memopt-opt %s --memopt-set-target=target=h100 --memopt-choose-kernels | FileCheck %s --check-prefix=H100
// RUN: memopt-opt %s --memopt-set-target=target=t4 --memopt-choose-kernels | FileCheck %s --check-prefix=T4
// RUN: memopt-opt %s --memopt-set-target=target=cpu --memopt-choose-kernels | FileCheck %s --check-prefix=CPU

// cuDNN has attention from sm_80 on, and none with a window.
// H100: graph.attention {{.*}}cudnn
// H100: graph.attention {{.*}}mma_depth = 16{{.*}}tiled
// T4-COUNT-2: graph.attention {{.*}}mma_depth = 8{{.*}}tiled
// CPU-NOT: {{cudnn,|tiled}}
!heads = tensor<2x64x4x32xf16>
!sums = tensor<2x4x64xf32>
graph.entry @main {
  %x = graph.input "x" : !heads
  %a, %a_sums = graph.attention %x, %x, %x {scale = 1.0, causal}
      : (!heads, !heads, !heads) -> (!heads, !sums)
  %b, %b_sums = graph.attention %a, %x, %x {scale = 1.0, causal, window = 16}
      : (!heads, !heads, !heads) -> (!heads, !sums)
  graph.output "y" %b : !heads
}
