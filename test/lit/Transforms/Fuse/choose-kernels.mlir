// RUN: memopt-opt %s --memopt-set-target=target=h100 --memopt-choose-kernels | FileCheck %s --check-prefix=H100
// RUN: memopt-opt %s --memopt-set-target=target=t4 --memopt-choose-kernels | FileCheck %s --check-prefix=T4
// RUN: memopt-opt %s --memopt-set-target=target=cpu --memopt-choose-kernels | FileCheck %s --check-prefix=CPU

// cuDNN has attention from sm_80 on. Tiles are faster for a narrow window, and
// each op records the shared memory that they may take.
// H100: graph.attention {{.*}}cudnn{{.*}}shared_bytes = 232448
// H100: graph.attention {{.*}}mma_depth = 16{{.*}}tiled, warp_groups
// T4-COUNT-2: graph.attention {{.*}}mma_depth = 8{{.*}}shared_bytes = 65536{{.*}}tiled
// CPU-NOT: {{cudnn,|tiled}}
!heads = tensor<2x1024x4x32xf16>
!sums = tensor<2x4x1024xf32>
graph.entry @main {
  %x = graph.input "x" : !heads
  %a, %a_sums = graph.attention %x, %x, %x {scale = 1.0, causal}
      : (!heads, !heads, !heads) -> (!heads, !sums)
  %b, %b_sums = graph.attention %a, %x, %x {scale = 1.0, causal, window = 16}
      : (!heads, !heads, !heads) -> (!heads, !sums)
  graph.output "y" %b : !heads
}
