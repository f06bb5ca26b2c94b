"""How much a client may ask of the server. docs/server.md lists these limits."""

BODY_BYTES = 64 * 2**20
"""Also the most that one request may have fetched."""
HELD_BYTES = 1024 * 2**20
"""Of the bodies and the downloads of all requests together."""
MESSAGES = 4096
CHARACTERS = 1_000_000
"""Of the text of all messages and tools."""
TOKENS = 131_072
"""Of a prompt and its answer, unless the model's context or the memory holds fewer."""
MEDIA = 64
PICTURE_PIXELS = 64_000_000
"""Of one picture, page or frame."""
REQUEST_PIXELS = 1_000_000_000
"""Of all pictures and pages of one request."""
FRAMES = 1024
"""The pictures, pages and sampled frames of one request, unless `video_maxlen` is above that."""
TOOLS = 128
SCHEMA_SECONDS = 5.0
"""To compile all schemas of one request."""
STOPS, STOP_CHARACTERS = 16, 256
ALTERNATIVES = 20
WAITING = 128
"""The requests beyond those that are answered at once."""
CONNECTIONS = 512
PATIENCE = 20.0
"""The seconds that a connection may stall, whether it is sending or receiving."""
SLOWEST_UPLOAD = 16_000
"""In bytes per second."""
