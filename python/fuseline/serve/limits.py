"""What a request may ask for. docs/serving.md states each, and those of a grammar."""

BODY_BYTES = 32 << 20
ARRIVING_BYTES = 512 << 20  # of all the bodies that are on their way
LEAST_RATE = 16 << 10  # bytes a second of a body, after the first `STALL_SECONDS`
HEADER_BYTES = 64 << 10
MESSAGES = 4096
CHOICES = 128  # `n` times the prompts
STOP_STRINGS, STOP_LENGTH = 32, 1024
GRAMMAR_SECONDS = 1.0  # of processor time, to compile one
PICTURES = 16
PIXELS = 64_000_000  # of one picture
ALL_PIXELS = 256_000_000
PICTURE_ASPECT = 200  # A processor that scales the short side up would make more of it.
SOUND_SECONDS = 3600
SOUND_SAMPLES = 400_000_000  # of all channels
EMBEDDING_INPUTS = 2048
STALL_SECONDS = 30.0  # for which a client may send none of its request, or read none of a reply
