// RUN: sed -e 's/OFFSET/256/' -e '/LATE/d' %s | memopt-opt --memopt-verify-plan -o /dev/null
// RUN: sed -e 's/OFFSET/0/' -e '/EARLY/d' %s | not memopt-opt --memopt-verify-plan 2>&1 | FileCheck %s --check-prefix=REUSED
// RUN: sed -e 's/OFFSET/256/' -e '/EARLY/d' -e '/LATE/d' %s | not memopt-opt --memopt-verify-plan 2>&1 | FileCheck %s --check-prefix=RUNNING
// RUN: sed -e 's/"spill"/"all_reduce"/' -e 's/at 0 {on_host}/at 768/' %s > %t
// RUN: sed -e 's/OFFSET/256/' -e '/EARLY/d' %t | memopt-opt --memopt-verify-plan -o /dev/null
// RUN: sed -e 's/OFFSET/0/' -e '/EARLY/d' %t | not memopt-opt --memopt-verify-plan 2>&1 | FileCheck %s --check-prefix=REUSED

// A spill or a collective may run as late as its await, so its source must last.
// REUSED: reads a buffer at offset 0 that was overwritten
// RUNNING: starts a copy that nothing awaits
!bytes = memref<256xi8>
!floats = memref<64xf32>
module attributes {memopt.arena_bytes = 1024, memopt.host_bytes = 256} {
  exec.entry @train {
    %x = exec.buffer "activations" at 0 : !bytes
    %xs = exec.view %x : !bytes as !floats
    exec.input "x" %xs : !floats
    %y = exec.buffer "activations" at 512 : !bytes
    %ys = exec.view %y : !bytes as !floats
    exec.input "y" %ys : !floats
    %h = exec.buffer "activations" at 0 {on_host} : !bytes
    %hs = exec.view %h : !bytes as !floats
    %z = exec.buffer "activations" at OFFSET : !bytes
    %zs = exec.view %z : !bytes as !floats
    exec.launch "spill" {} ins(%xs) outs(%hs) attributes {seconds = 0.0} : !floats, !floats
    exec.launch "await" {} ins(%xs, %hs) outs() attributes {seconds = 0.0} : !floats, !floats // EARLY
    exec.launch "cumsum" {} ins(%ys) outs(%zs) attributes {seconds = 0.0} : !floats, !floats
    exec.launch "await" {} ins(%xs, %hs) outs() attributes {seconds = 0.0} : !floats, !floats // LATE
  }
}
