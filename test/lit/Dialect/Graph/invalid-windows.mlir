// RUN: memopt-opt %s --split-input-file --verify-diagnostics

graph.entry @main {
  %x = graph.input "x" : tensor<6x4xf32>
  %w = graph.input "w" : tensor<4x4xf32>
  // expected-error @+1 {{one to three axes of positions}}
  %r:1 = graph.convolution %x, %w {strides = array<i64: 1>, dilations = array<i64: 1>, padding = array<i64: 0>, groups = 1}
      : (tensor<6x4xf32>, tensor<4x4xf32>) -> tensor<6x4xf32>
}

// -----

graph.entry @main {
  %x = graph.input "x" : tensor<2x6x4xf32>
  %w = graph.input "w" : tensor<8x3x4xf32>
  // expected-error @+1 {{a stride, a dilation and a padding per axis}}
  %r:1 = graph.convolution %x, %w {strides = array<i64: 0>, dilations = array<i64: 1>, padding = array<i64: 0>, groups = 1}
      : (tensor<2x6x4xf32>, tensor<8x3x4xf32>) -> tensor<2x4x8xf32>
}

// -----

graph.entry @main {
  %x = graph.input "x" : tensor<2x6x4xf32>
  %w = graph.input "w" : tensor<8x3x2xf32>
  // expected-error @+1 {{needs a filter of}}
  %r:1 = graph.convolution %x, %w {strides = array<i64: 1>, dilations = array<i64: 1>, padding = array<i64: 0>, groups = 1}
      : (tensor<2x6x4xf32>, tensor<8x3x2xf32>) -> tensor<2x4x8xf32>
}

// -----

graph.entry @main {
  %x = graph.input "x" : tensor<2x6x4xf32>
  %w = graph.input "w" : tensor<4x3x8xf32>
  // expected-error @+1 {{one output position per window}}
  %r:1 = graph.transposed_convolution %x, %w {strides = array<i64: 1>, dilations = array<i64: 1>, padding = array<i64: 0>, groups = 1}
      : (tensor<2x6x4xf32>, tensor<4x3x8xf32>) -> tensor<2x9x8xf32>
}

// -----

graph.entry @main {
  %x = graph.input "x" : tensor<2x6x4xf32>
  %w = graph.input "w" : tensor<8x3x4xf32>
  %b = graph.input "b" : tensor<4xf32>
  // expected-error @+1 {{a bias with a value per channel}}
  %r:1 = graph.convolution %x, %w, %b {strides = array<i64: 1>, dilations = array<i64: 1>, padding = array<i64: 0>, groups = 1}
      : (tensor<2x6x4xf32>, tensor<8x3x4xf32>, tensor<4xf32>) -> tensor<2x4x8xf32>
}

// -----

graph.entry @main {
  %x = graph.input "x" : tensor<2x6x4xf32>
  // expected-error @+1 {{keeps the channels}}
  %r:1 = graph.pool %x {window = array<i64: 3>, strides = array<i64: 1>, dilations = array<i64: 1>, padding = array<i64: 0>}
      : (tensor<2x6x4xf32>) -> tensor<2x4x8xf32>
}

// -----

graph.entry @main {
  %x = graph.input "x" : tensor<2x200x4xf32>
  // expected-error @+1 {{an integer that can count its window}}
  %r:2 = graph.pool %x {window = array<i64: 200>, strides = array<i64: 1>, dilations = array<i64: 1>, padding = array<i64: 0>}
      : (tensor<2x200x4xf32>) -> (tensor<2x1x4xf32>, tensor<2x1x4xi8>)
}

// -----

graph.entry @main {
  %x = graph.input "x" : tensor<2x6x4xf32>
  // expected-error @+1 {{two floats per channel}}
  %r:1 = graph.moments %x
      : (tensor<2x6x4xf32>) -> tensor<2x6xf32>
}

// -----

graph.entry @main {
  %x = graph.input "x" : tensor<2x6x4xf32>
  %a = graph.input "a" : tensor<4xf32>
  %b = graph.input "b" : tensor<4xf32>
  %c = graph.input "c" : tensor<4xf32>
  %d = graph.input "d" : tensor<6xf32>
  // expected-error @+1 {{a value per channel}}
  %r:1 = graph.batch_norm %x, %a, %b, %c, %d {epsilon = 1.0}
      : (tensor<2x6x4xf32>, tensor<4xf32>, tensor<4xf32>, tensor<4xf32>, tensor<6xf32>) -> tensor<2x6x4xf32>
}

// -----

graph.entry @main {
  %x = graph.input "x" : tensor<2x6x4xf32>
  %w = graph.input "w" : tensor<20xf32>
  %h = graph.input "h" : tensor<1x6x3xf32>
  // expected-error @+1 {{needs 27 weights}}
  %r:2 = graph.recurrence tanh %x, %w, %h
      : (tensor<2x6x4xf32>, tensor<20xf32>, tensor<1x6x3xf32>) -> (tensor<2x6x3xf32>, tensor<6x6xf32>)
}

// -----

graph.entry @main {
  %x = graph.input "x" : tensor<2x6x4xf32>
  %w = graph.input "w" : tensor<108xf32>
  %h = graph.input "h" : tensor<1x6x3xf32>
  // expected-error @+1 {{exactly if it is an LSTM}}
  %r:2 = graph.recurrence lstm %x, %w, %h
      : (tensor<2x6x4xf32>, tensor<108xf32>, tensor<1x6x3xf32>) -> (tensor<2x6x3xf32>, tensor<6x30xf32>)
}

// -----

graph.entry @main {
  %x = graph.input "x" : tensor<2x6x5xf32>
  %w = graph.input "w" : tensor<108xf32>
  %h = graph.input "h" : tensor<1x6x34359738367xf32>
  // expected-error @+1 {{or units than the limit of 16777215}}
  %r:2 = graph.recurrence tanh %x, %w, %h
      : (tensor<2x6x5xf32>, tensor<108xf32>, tensor<1x6x34359738367xf32>) -> (tensor<2x6x34359738367xf32>, tensor<6x30xf32>)
}
