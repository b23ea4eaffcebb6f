"""One tap a library. A tap is handed its library, and never imports it."""
