"""From lowered TIR to GLSL compute shaders. `kernel.translate` is the way in."""
