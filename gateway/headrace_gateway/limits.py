"""The most that one request may ask. Each is above real use; docs/api.md states them."""

BODY_BYTES = 32 << 20
BODY_SILENCE_S = 30  # the longest that a client may pause while it sends
BODY_BYTES_A_SECOND = 1024  # the least mean rate, beyond that first pause
ARRIVING_BYTES = 256 << 20  # of one key's bodies and images that a gateway is still reading
HEAD_BYTES = 64 << 10
HEAD_S = 30
NESTING = 64
CONTAINERS = 200_000  # objects and arrays in one body
PROMPT_TOKENS = 1 << 21  # of a prompt that is given as ids
DETOKENIZED_TOKENS = 1 << 18
CHOICES = 128
PROMPTS = 2048  # times n
QUEUED_BYTES = 64 << 20  # the prompts times n, as a worker holds a copy for each choice
MESSAGES = 10_000
PARTS = 10_000  # of one message; and its tool calls
CONVERSATION_BYTES = 32 << 20  # of a response, with those before it
NAME_CHARACTERS = 1024  # of a model, an id, a file's name, a cache key or a salt
STOP_STRINGS = 32
STOP_CHARACTERS = 1024
LOGIT_BIASES = 4096
STOP_TOKENS = 256
ALLOWED_TOKENS = 1 << 18
BAD_WORDS = 256
BAD_WORD_CHARACTERS = 128
GUIDE_CHARACTERS = 64 << 10  # of a pattern, a grammar, or all of a list of choices
GUIDED_CHOICES = 1000
QUERY_CHARACTERS = 64 << 10  # of a query to rerank by, which is copied into each job
REFERRED_RESPONSES = 1000  # that the item references of one request may point into
REFERRED_BYTES = 256 << 20  # of those responses, as they are stored
ALTERNATIVES = 20
LOGPROBS = 1 << 21  # that a gateway holds for one reply, alternatives included
TOOLS = 128
INCLUDES = 64
IMAGES = 100
IMAGE_BYTES = 24 << 20  # of all of a request's images, which in base64 would fill a body
URL_CHARACTERS = 8192  # of one that is fetched
FETCH_S = 10  # for all of a request's URLs
REDIRECTS = 3

UNREAD_ENTRIES = 4096  # that may pile up behind a client which has stopped reading

FILE_BYTES = 200 << 20
BATCH_LINES = 50_000
OPEN_BATCHES = 1000  # of one key
OPEN_RESPONSES = 1000  # of one key, in the background
