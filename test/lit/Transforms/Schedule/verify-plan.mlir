// RUN: memopt-opt %s --split-input-file --verify-diagnostics --memopt-verify-plan

// A fused kernel may work in place.
module attributes {memopt.arena_bytes = 1024, memopt.persistent_bytes = 256} {
  exec.entry @main {
    %x_bytes = exec.buffer "activations" at 256 : memref<256xi8>
    %x = exec.view %x_bytes : memref<256xi8> as memref<64xf32>
    exec.input "x" %x : memref<64xf32>
    %y_bytes = exec.buffer "activations" at 256 : memref<256xi8>
    %y = exec.view %y_bytes : memref<256xi8> as memref<64xf32>
    exec.launch "fused" {rows = 1, columns = 64, parts = 1} ins(%x) outs(%y) attributes {seconds = 0.0} : memref<64xf32>, memref<64xf32> {
    ^bb0(%s: f32):
      graph.yield %s : f32
    }
  }
}

// -----

// But not when it reads in another order.
module attributes {memopt.arena_bytes = 1024, memopt.persistent_bytes = 256} {
  exec.entry @main {
    %x_bytes = exec.buffer "activations" at 256 : memref<256xi8>
    %x = exec.view %x_bytes : memref<256xi8> as memref<64xf32>
    exec.input "x" %x : memref<64xf32>
    %t = exec.view %x_bytes : memref<256xi8> as memref<8x8xf32, strided<[1, 8]>>
    %y_bytes = exec.buffer "activations" at 256 : memref<256xi8>
    %y = exec.view %y_bytes : memref<256xi8> as memref<64xf32>
    // expected-error @+1 {{writes over an operand while it reads it}}
    exec.launch "fused" {rows = 1, columns = 64, parts = 1} ins(%t) outs(%y) attributes {seconds = 0.0} : memref<8x8xf32, strided<[1, 8]>>, memref<64xf32> {
    ^bb0(%s: f32):
      graph.yield %s : f32
    }
  }
}

// -----

// No other kernel may.
module attributes {memopt.arena_bytes = 1024, memopt.persistent_bytes = 256} {
  exec.entry @main {
    %x_bytes = exec.buffer "activations" at 256 : memref<256xi8>
    %x = exec.view %x_bytes : memref<256xi8> as memref<64xf32>
    exec.input "x" %x : memref<64xf32>
    %y_bytes = exec.buffer "activations" at 256 : memref<256xi8>
    %y = exec.view %y_bytes : memref<256xi8> as memref<64xf32>
    // expected-error @+1 {{writes over an operand while it reads it}}
    exec.launch "cumsum" {} ins(%x) outs(%y) attributes {seconds = 0.0} : memref<64xf32>, memref<64xf32>
  }
}

// -----

// The place of %x is reused before its last reader.
module attributes {memopt.arena_bytes = 1024, memopt.persistent_bytes = 256} {
  exec.entry @main {
    %x_bytes = exec.buffer "activations" at 256 : memref<256xi8>
    %x = exec.view %x_bytes : memref<256xi8> as memref<64xf32>
    exec.input "x" %x : memref<64xf32>
    %y_bytes = exec.buffer "activations" at 512 : memref<256xi8>
    %y = exec.view %y_bytes : memref<256xi8> as memref<64xf32>
    exec.launch "cumsum" {} ins(%x) outs(%y) attributes {seconds = 0.0} : memref<64xf32>, memref<64xf32>
    %z_bytes = exec.buffer "activations" at 256 : memref<256xi8>
    %z = exec.view %z_bytes : memref<256xi8> as memref<64xf32>
    // expected-note @+1 {{overwritten here}}
    exec.launch "cumsum" {} ins(%y) outs(%z) attributes {seconds = 0.0} : memref<64xf32>, memref<64xf32>
    %late_bytes = exec.buffer "activations" at 768 : memref<256xi8>
    %late = exec.view %late_bytes : memref<256xi8> as memref<64xf32>
    // expected-error @+1 {{reads a buffer at offset 256 that was overwritten}}
    exec.launch "cumsum" {} ins(%x) outs(%late) attributes {seconds = 0.0} : memref<64xf32>, memref<64xf32>
  }
}

// -----

// A weight's old value is read after its update.
module attributes {memopt.arena_bytes = 1024, memopt.persistent_bytes = 256} {
  graph.variable trained @w : tensor<64xf32>
  exec.place @w at 0
  exec.entry @main {
    %old_bytes = exec.buffer "activations" at 0 of @w : memref<256xi8>
    %old = exec.view %old_bytes : memref<256xi8> as memref<64xf32>
    %new_bytes = exec.buffer "activations" at 0 of @w : memref<256xi8>
    %new = exec.view %new_bytes : memref<256xi8> as memref<64xf32>
    // expected-note @+1 {{overwritten here}}
    exec.launch "fused" {rows = 1, columns = 64, parts = 1} ins(%old) outs(%new) attributes {seconds = 0.0} : memref<64xf32>, memref<64xf32> {
    ^bb0(%s: f32):
      graph.yield %s : f32
    }
    %y_bytes = exec.buffer "activations" at 256 : memref<256xi8>
    %y = exec.view %y_bytes : memref<256xi8> as memref<64xf32>
    // expected-error @+1 {{reads a buffer at offset 0 that was overwritten}}
    exec.launch "cumsum" {} ins(%old) outs(%y) attributes {seconds = 0.0} : memref<64xf32>, memref<64xf32>
  }
}

// -----

// Nothing makes %x.
module attributes {memopt.arena_bytes = 1024, memopt.persistent_bytes = 256} {
  exec.entry @main {
    %x_bytes = exec.buffer "activations" at 256 : memref<256xi8>
    %x = exec.view %x_bytes : memref<256xi8> as memref<64xf32>
    %y_bytes = exec.buffer "activations" at 512 : memref<256xi8>
    %y = exec.view %y_bytes : memref<256xi8> as memref<64xf32>
    // expected-error @+1 {{reads a buffer that nothing has written}}
    exec.launch "cumsum" {} ins(%x) outs(%y) attributes {seconds = 0.0} : memref<64xf32>, memref<64xf32>
  }
}

// -----

// A buffer lies past the arena.
module attributes {memopt.arena_bytes = 1024, memopt.persistent_bytes = 256} {
  exec.entry @main {
    // expected-error @+1 {{needs an aligned place in the transient region}}
    %x_bytes = exec.buffer "activations" at 1024 : memref<256xi8>
    %x = exec.view %x_bytes : memref<256xi8> as memref<64xf32>
  }
}

// -----

// A view is larger than its buffer.
module attributes {memopt.arena_bytes = 1024, memopt.persistent_bytes = 256} {
  exec.entry @main {
    %x_bytes = exec.buffer "activations" at 256 : memref<256xi8>
    %x = exec.view %x_bytes : memref<256xi8> as memref<64xf32>
    // expected-error @+1 {{reaches outside its buffer}}
    %long = exec.view %x_bytes : memref<256xi8> as memref<65xf32>
  }
}

// -----

// Two variables share a place.
module attributes {memopt.arena_bytes = 1024, memopt.persistent_bytes = 256} {
  graph.variable trained @w : tensor<64xf32>
  exec.place @w at 0
  // expected-error @+1 {{overlaps another variable}}
  graph.variable trained @v : tensor<4xf32>
  exec.place @v at 0
  exec.entry @main {
  }
}

// -----

// A loop may fill an outer buffer in parts.
module attributes {memopt.arena_bytes = 2048, memopt.persistent_bytes = 256} {
  exec.entry @main {
    %x_bytes = exec.buffer "activations" at 256 : memref<256xi8>
    %x = exec.view %x_bytes : memref<256xi8> as memref<64xf32>
    exec.input "x" %x : memref<64xf32>
    %y_bytes = exec.buffer "activations" at 512 : memref<256xi8>
    exec.loop 2 {
      %part = exec.view %x_bytes : memref<256xi8> as memref<32xf32> {step = 32}
      %t_bytes = exec.buffer "activations" at 768 : memref<128xi8>
      %t = exec.view %t_bytes : memref<128xi8> as memref<32xf32>
      exec.launch "cumsum" {} ins(%part) outs(%t) attributes {seconds = 0.0} : memref<32xf32>, memref<32xf32>
      %u_bytes = exec.buffer "activations" at 1024 : memref<128xi8>
      %u = exec.view %u_bytes : memref<128xi8> as memref<32xf32>
      exec.launch "cumsum" {} ins(%t) outs(%u) attributes {seconds = 0.0} : memref<32xf32>, memref<32xf32>
      %out = exec.view %y_bytes : memref<256xi8> as memref<32xf32> {step = 32}
      exec.launch "cumsum" {} ins(%u) outs(%out) attributes {seconds = 0.0} : memref<32xf32>, memref<32xf32>
    }
    %y = exec.view %y_bytes : memref<256xi8> as memref<64xf32>
    exec.output "y" %y : memref<64xf32>
  }
}

// -----

// Its parts must cover that buffer.
module attributes {memopt.arena_bytes = 2048, memopt.persistent_bytes = 256} {
  exec.entry @main {
    %x_bytes = exec.buffer "activations" at 256 : memref<256xi8>
    %x = exec.view %x_bytes : memref<256xi8> as memref<64xf32>
    exec.input "x" %x : memref<64xf32>
    %y_bytes = exec.buffer "activations" at 512 : memref<256xi8>
    exec.loop 2 {
      %part = exec.view %x_bytes : memref<256xi8> as memref<32xf32> {step = 32}
      %t_bytes = exec.buffer "activations" at 768 : memref<128xi8>
      %t = exec.view %t_bytes : memref<128xi8> as memref<32xf32>
      exec.launch "cumsum" {} ins(%part) outs(%t) attributes {seconds = 0.0} : memref<32xf32>, memref<32xf32>
      %u_bytes = exec.buffer "activations" at 1024 : memref<128xi8>
      %u = exec.view %u_bytes : memref<128xi8> as memref<32xf32>
      exec.launch "cumsum" {} ins(%t) outs(%u) attributes {seconds = 0.0} : memref<32xf32>, memref<32xf32>
      %out = exec.view %y_bytes : memref<256xi8> as memref<32xf32> {step = 16}
      // expected-error @+1 {{or alone fill it}}
      exec.launch "cumsum" {} ins(%u) outs(%out) attributes {seconds = 0.0} : memref<32xf32>, memref<32xf32>
    }
    %y = exec.view %y_bytes : memref<256xi8> as memref<64xf32>
    exec.output "y" %y : memref<64xf32>
  }
}

// -----

// What a turn has read last is still needed by the next.
module attributes {memopt.arena_bytes = 2048, memopt.persistent_bytes = 256} {
  exec.entry @main {
    %x_bytes = exec.buffer "activations" at 256 : memref<256xi8>
    %x = exec.view %x_bytes : memref<256xi8> as memref<64xf32>
    exec.input "x" %x : memref<64xf32>
    %y_bytes = exec.buffer "activations" at 512 : memref<256xi8>
    exec.loop 2 {
      %part = exec.view %x_bytes : memref<256xi8> as memref<32xf32> {step = 32}
      %t_bytes = exec.buffer "activations" at 768 : memref<128xi8>
      %t = exec.view %t_bytes : memref<128xi8> as memref<32xf32>
      // expected-error @+1 {{that was overwritten}}
      exec.launch "cumsum" {} ins(%part) outs(%t) attributes {seconds = 0.0} : memref<32xf32>, memref<32xf32>
      %u_bytes = exec.buffer "activations" at 256 : memref<128xi8>
      %u = exec.view %u_bytes : memref<128xi8> as memref<32xf32>
      // expected-note @+1 {{overwritten here}}
      exec.launch "cumsum" {} ins(%t) outs(%u) attributes {seconds = 0.0} : memref<32xf32>, memref<32xf32>
      %out = exec.view %y_bytes : memref<256xi8> as memref<32xf32> {step = 32}
      exec.launch "cumsum" {} ins(%u) outs(%out) attributes {seconds = 0.0} : memref<32xf32>, memref<32xf32>
    }
    %y = exec.view %y_bytes : memref<256xi8> as memref<64xf32>
    exec.output "y" %y : memref<64xf32>
  }
}
