"""One pool for many processes: `tangram serve`, and its clients."""
