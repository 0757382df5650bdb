// RUN: memopt-opt %s --split-input-file --verify-diagnostics

graph.entry @main {
  // expected-error @+1 {{static, non-empty shape}}
  %x = graph.input "x" : tensor<?x4xf32>
}

// -----

// expected-error @+1 {{must be f32 to be trained}}
graph.variable trained @w : tensor<4xbf16>

// -----

graph.variable trained @w : tensor<4xf32>
graph.entry @main {
  // expected-error @+1 {{@w has type 'tensor<4xf32>'}}
  %w = graph.read @w : tensor<5xf32>
}

// -----

graph.entry @main {
  %x = graph.input "x" : tensor<2x4xf32>
  // expected-error @+1 {{must keep the number of elements}}
  %y = graph.reshape %x : (tensor<2x4xf32>) -> tensor<9xf32>
}

// -----

graph.entry @main {
  %x = graph.input "x" : tensor<2x2xf32>
  // expected-error @+1 {{needs a permutation}}
  %y = graph.transpose %x {permutation = array<i64: 0, 0>} : (tensor<2x2xf32>) -> tensor<2x2xf32>
}

// -----

graph.entry @main {
  %x = graph.input "x" : tensor<2xf32>
  // expected-error @+1 {{can only enlarge axes of size 1}}
  %y = graph.broadcast %x : (tensor<2xf32>) -> tensor<4xf32>
}

// -----

graph.entry @main {
  %x = graph.input "x" : tensor<4xf32>
  // expected-error @+1 {{reaches outside the source}}
  %y = graph.slice %x {axis = 0, start = 2} : (tensor<4xf32>) -> tensor<3xf32>
}

// -----

graph.entry @main {
  %x = graph.input "x" : tensor<4xf32>
  // expected-error @+1 {{takes 2 operands}}
  %y = graph.map add %x : (tensor<4xf32>) -> tensor<4xf32>
}

// -----

graph.entry @main {
  %x = graph.input "x" : tensor<4xf32>
  // expected-error @+1 {{must keep each axis or reduce it to size 1}}
  %y = graph.reduce sum %x : (tensor<4xf32>) -> tensor<2xf32>
}

// -----

graph.entry @main {
  %x = graph.input "x" : tensor<4xf32>
  // expected-error @+1 {{integer indices}}
  %y = graph.gather %x, %x {axis = 0} : (tensor<4xf32>, tensor<4xf32>) -> tensor<4xf32>
}

// -----

graph.entry @main {
  %x = graph.input "x" : tensor<2x4xf32>
  // expected-error @+1 {{multiplies [..., m, k] by [..., k, n]}}
  %y = graph.matmul %x, %x : (tensor<2x4xf32>, tensor<2x4xf32>) -> tensor<2x4xf32>
}

// -----

!q = tensor<1x4x2x8xf32>
graph.entry @main {
  %q = graph.input "q" : !q
  // expected-error @+1 {{with one above 0 random keys}}
  %y:2 = graph.attention %q, %q, %q {scale = 1.0, dropout = 0.5} : (!q, !q, !q) -> (!q, tensor<1x2x4xf32>)
}

// -----

graph.entry @main {
  %x = graph.input "x" : tensor<6xf32>
  // expected-error @+1 {{needs one element per position or per row}}
  %y = graph.fused %x attributes {rows = 2, columns = 4} : (tensor<6xf32>) -> tensor<8xf32> {
  ^bb0(%a: f32):
    graph.yield %a : f32
  }
}
