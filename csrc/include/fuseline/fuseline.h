/* Runs compiled Fuseline programs from C, with no Python and no libtorch. fuseline.hpp wraps this
 * for C++.
 *
 * Stability. Later releases add functions and constants, and change none of these.
 * Errors.    No exception leaves a function here. One that can fail returns a status, and leaves
 *            its message in fuseline_last_error().
 * Ownership. Each handle is freed once, by its own function, when no call is using it. Arguments
 *            are borrowed for the call only, unless their function says otherwise.
 * Threads.   Any thread may call anything. A program never changes, and serves any number of
 *            sessions at once. Calls on one session take turns.
 * Fork.      A child may go on using the CPU. It gets an error from a GPU that its parent had
 *            opened, and from a session that was in the middle of a call. */
#ifndef FUSELINE_FUSELINE_H
#define FUSELINE_FUSELINE_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)
/* NOLINTBEGIN(modernize-use-using) */

typedef int32_t fuseline_status;
enum {
  FUSELINE_OK = 0,
  FUSELINE_BAD_ARGUMENT = 1, /* Refused before anything was launched. */
  FUSELINE_BAD_FILE = 2,     /* Absent, truncated, damaged, foreign, or of a later format. */
  FUSELINE_UNAVAILABLE = 3,  /* Loading needs a device, library, compiler or fallback function. */
  FUSELINE_OUT_OF_MEMORY = 4,
  FUSELINE_FAILED = 5,      /* Anything else, such as an index out of range or a device's fault. */
  FUSELINE_INTERRUPTED = 6, /* By fuseline_interrupt. */
  FUSELINE_QUEUE_FULL = 7   /* From fuseline_submit. */
};

/* The message of this thread's latest failure, or "". It lasts until its next failure. */
const char* fuseline_last_error(void);

typedef int32_t fuseline_dtype;
enum {
  FUSELINE_BOOL = 0,
  FUSELINE_UINT8 = 1,
  FUSELINE_INT8 = 2,
  FUSELINE_INT16 = 3,
  FUSELINE_INT32 = 4,
  FUSELINE_INT64 = 5,
  FUSELINE_FLOAT16 = 6,
  FUSELINE_BFLOAT16 = 7,
  FUSELINE_FLOAT32 = 8,
  FUSELINE_FLOAT64 = 9
};

/* The bytes of one element, or 0 if there is no such type. */
size_t fuseline_dtype_size(fuseline_dtype dtype);

/* A view of memory. It owns nothing. Kernels use it in place if it is dense, aligned to 16 bytes
 * and in their device's memory, which on the CPU and on Metal is the host's. Any other is copied
 * through a buffer that the session keeps. */
typedef struct fuseline_tensor {
  void* data;
  fuseline_dtype dtype;
  int32_t on_device; /* 1 for the memory of the program's CUDA device, and 0 for the host's. */
  size_t rank;
  const int64_t* shape;
  const int64_t* strides; /* In bytes. NULL is dense and row-major. */
} fuseline_tensor;

/* ---- Programs: weights and kernels on one device ---- */

typedef struct fuseline_program fuseline_program;

/* One use of an operator that has no kernel. All of it lasts only until the function returns. */
typedef struct fuseline_fallback_call {
  const char* name;
  const char* args; /* JSON, in which {"tensor": n} is inputs[n]. docs/format.md has the rest. */
  const char* kwargs;
  const fuseline_tensor* inputs; /* Dense, in the device's memory, and only to be read. */
  size_t input_count;
  const fuseline_tensor* outputs;
  size_t output_count;
  void* stream; /* On CUDA, the function enqueues its work here. */
} fuseline_fallback_call;

/* `function` runs on the thread that called the session, so on several at once for several
 * sessions. It returns NULL, or a message, which is copied. `context` must outlive the sessions. */
typedef struct fuseline_fallback {
  const char* name; /* Such as "aten.linalg_svd.default". */
  const char* (*function)(void* context, const fuseline_fallback_call* call);
  void* context;
} fuseline_fallback;

/* Loads a .fuse file, which holds executable code: load only what you trust. The program does not
 * depend on the file afterwards.
 *
 * `device` is "cuda", "cuda:1", "metal", "cpu", or "auto" or NULL for the first of these that is
 * present and that the file was built for. Each operator that has no kernel needs a fallback.
 * On failure, `*program` is NULL. A warning goes to stderr if "auto" passes over a GPU that is too
 * old, or if kernels that were built for another card take a slower form. */
fuseline_status fuseline_load(const char* path, const char* device,
                              const fuseline_fallback* fallbacks, size_t fallback_count,
                              fuseline_program** program);

/* The same for a file's bytes, which must stay as they are until the program and all its sessions
 * and replies are freed. If they are aligned to 64, the CPU uses the weights where they lie. */
fuseline_status fuseline_load_memory(const void* data, size_t size, const char* device,
                                     const fuseline_fallback* fallbacks, size_t fallback_count,
                                     fuseline_program** program);

/* Its sessions keep what they need of it. NULL is ignored. */
void fuseline_program_free(fuseline_program* program);

/* An input, an output or a state. */
typedef struct fuseline_port {
  const char* name;
  fuseline_dtype dtype;
  int32_t written; /* Nonzero for an output, and for an input that the model changes. */
  size_t rank;
  const int64_t* min_shape;
  const int64_t* max_shape;
} fuseline_port;

typedef struct fuseline_method {
  const char* name;
  const fuseline_port* inputs;
  size_t input_count;
  const fuseline_port* outputs;
  size_t output_count;
} fuseline_method;

/* What these two return lasts until the program is freed. The device is "cpu", "cuda:0" or the
 * like. A call of the model is the method "forward". A language model has none: it generates. */
const char* fuseline_device(const fuseline_program* program);
const fuseline_method* fuseline_methods(const fuseline_program* program, size_t* count);

/* The position of a method among those, which is how other functions take it. */
fuseline_status fuseline_find_method(const fuseline_program* program, const char* name,
                                     size_t* method);

/* The tensors that a session keeps from call to call, under the model's names for them. Each has
 * one shape. One that the file gives no type is a row of FUSELINE_UINT8. A language model has none.
 * The list lasts until the program is freed. */
const fuseline_port* fuseline_states(const fuseline_program* program, size_t* count);

/* An axis of an output whose size depends on the data. The output has its largest shape, with zeros
 * past the real size, which the call leaves in the output `size`: an int64 with no axes. */
typedef struct fuseline_counted_axis {
  size_t output;
  size_t axis;
  size_t size;
} fuseline_counted_axis;

/* Those of a method, if there is one at that position. The list lasts until the program is freed.
 */
const fuseline_counted_axis* fuseline_counted_axes(const fuseline_program* program, size_t method,
                                                   size_t* count);

/* Fills `shape`, which has room for that output's rank, with its sizes in a call on such inputs.
 * Their data is not read. */
fuseline_status fuseline_output_shape(const fuseline_program* program, size_t method,
                                      const fuseline_tensor* inputs, size_t input_count,
                                      size_t output, int64_t* shape);

/* A language model's tokenizer, as the text of tokenizer.json, with a zero after it. NULL if the
 * file has none. It lasts until the program is freed. */
const char* fuseline_tokenizer(const fuseline_program* program, size_t* size);

/* What a token stands for, with no zero after it. It may be a part of a UTF-8 character, and is
 * empty for a special token, or an id that only pads the vocabulary. NULL if the file has no
 * tokenizer, or the model no such token. It lasts until the program is freed. */
const char* fuseline_token_bytes(const fuseline_program* program, int64_t token, size_t* size);

/* ---- Sessions: working memory and a copy of the state ---- */

typedef struct fuseline_session fuseline_session;

/* On failure, `*session` is NULL. */
fuseline_status fuseline_session_create(const fuseline_program* program,
                                        fuseline_session** session);

/* Waits for its calls. NULL is ignored. */
void fuseline_session_free(fuseline_session* session);

/* Runs a method, given by its index, and waits for it. Outputs have their exact shapes, and share
 * no memory with another tensor. It allocates only in the first call with each shape and layout, of
 * which a session keeps the latest 64.
 *
 * `stream` is a cudaStream_t of the device's primary context, or NULL for the default stream.
 * Other devices ignore it. A call on another stream than the last is ordered after that one.
 *
 * A call that fails once it has begun may leave the state half updated. If there is any, calls and
 * fuseline_get_state then fail until fuseline_reset or fuseline_set_state. */
fuseline_status fuseline_run(fuseline_session* session, size_t method,
                             const fuseline_tensor* inputs, size_t input_count,
                             const fuseline_tensor* outputs, size_t output_count, void* stream);

/* The same, but it does not wait if all tensors are on a CUDA device. Their memory must then last
 * until the stream has passed the call, and an index out of range fails some later call. */
fuseline_status fuseline_enqueue(fuseline_session* session, size_t method,
                                 const fuseline_tensor* inputs, size_t input_count,
                                 const fuseline_tensor* outputs, size_t output_count, void* stream);

/* Waits for all calls so far, and fails if one of them met an index out of range. */
fuseline_status fuseline_synchronize(fuseline_session* session);

/* Gives the state its initial values. A language model forgets its cache. */
fuseline_status fuseline_reset(fuseline_session* session);

/* Makes the random numbers of the session's later calls repeatable. Without it, each session has
 * its own. They are no part of the state, and go on after fuseline_reset. */
fuseline_status fuseline_seed(fuseline_session* session, uint64_t seed);

/* These copy the whole state out or in, after all calls so far, and wait. They take a tensor for
 * each of fuseline_states, in that order, on the host or on the device. If one of them does not
 * fit, nothing changes. `stream` is as for fuseline_run. */
fuseline_status fuseline_get_state(fuseline_session* session, const fuseline_tensor* tensors,
                                   size_t count, void* stream);
fuseline_status fuseline_set_state(fuseline_session* session, const fuseline_tensor* tensors,
                                   size_t count, void* stream);

/* Asks the session's call in progress to stop with FUSELINE_INTERRUPTED, and returns at once. The
 * CPU stops between two steps, and a generation between two tokens or chunks of its prompt. Work
 * that a GPU has been given runs on. With no call in progress it does nothing. It is safe on any
 * thread and in a signal handler. NULL is ignored. */
void fuseline_interrupt(fuseline_session* session);

/* All zeros takes the likeliest token. */
typedef struct fuseline_sampling {
  float temperature;
  float top_p;   /* 0 keeps all. */
  int64_t top_k; /* 0 keeps all. */
  int64_t seed;
} fuseline_sampling;

/* Continues a prompt with a language model. It passes each new token to `on_token`, on this thread,
 * up to an end token, `max_new_tokens`, or a nonzero return. Only the part of the prompt that the
 * session's cache lacks is run. `sampling` may be NULL. On CUDA it uses the default stream.
 * It follows the generation_config in the file, and refuses a setting that is not implemented. */
fuseline_status fuseline_generate(fuseline_session* session, const int64_t* prompt, size_t length,
                                  int64_t max_new_tokens, const fuseline_sampling* sampling,
                                  int (*on_token)(void* context, int64_t token), void* context);

/* The same, with settings in place of the file's. `config` is NULL or a JSON object with the names
 * of transformers' generation_config, in which null turns a setting off:
 * {"repetition_penalty": 1.2, "eos_token_id": [2, 7], "min_length": null} */
fuseline_status fuseline_generate_with(fuseline_session* session, const int64_t* prompt,
                                       size_t length, int64_t max_new_tokens,
                                       const fuseline_sampling* sampling, const char* config,
                                       int (*on_token)(void* context, int64_t token),
                                       void* context);

/* An input of a language model, under the name that it has in transformers. It is dense, and in the
 * host's memory. Floats are FUSELINE_FLOAT32, and a picture's mask is FUSELINE_BOOL. */
typedef struct fuseline_input {
  const char* name;
  fuseline_tensor tensor;
} fuseline_input;

/* The same, with further inputs for a batch of one: "input_features" or "input_ids" for an encoder,
 * "pixel_values", or "inputs_embeds" in place of the prompt. With inputs, an encoder-decoder's
 * prompt is the start of its reply, and may be empty for the model's own. Without, it is the
 * source. */
fuseline_status fuseline_generate_from(fuseline_session* session, const fuseline_input* inputs,
                                       size_t input_count, const int64_t* prompt, size_t length,
                                       int64_t max_new_tokens, const fuseline_sampling* sampling,
                                       const char* config,
                                       int (*on_token)(void* context, int64_t token),
                                       void* context);

/* ---- Many requests on one session of a language model ---- */

/* Says which tokens may come next. Its functions run on the scheduler's thread, where they may wait
 * for no reply. Each returns NULL, or a message, which is copied and fails the request. */
typedef struct fuseline_constraint {
  /* The mask comes as zeros. Bit `i % 32` of word `i / 32` allows token `i`. */
  const char* (*fill)(void* context, uint32_t* mask, size_t words);
  const char* (*accept)(void* context, int64_t token); /* Gets each new token. It may be NULL. */
  void* context;                                       /* It must outlive the reply. */
} fuseline_constraint;

enum { FUSELINE_MAX_TOP_TOKENS = 20 };

/* Up to `input_count`, these are the arguments of fuseline_generate_from. The rest may be zeros. */
typedef struct fuseline_request {
  const int64_t* prompt;
  size_t length;
  int64_t max_new_tokens;
  fuseline_sampling sampling;
  const char* config;
  const fuseline_input* inputs;
  size_t input_count;
  int32_t logprobs;  /* Nonzero gives each token its log-probability. */
  int32_t top_count; /* That, and so many of the likeliest tokens with theirs. */
  const fuseline_constraint* constraint;
} fuseline_request;

/* Log-probabilities are the model's own, before any setting has changed them. */
typedef struct fuseline_token {
  int64_t id;
  float logprob;
  int32_t top_count;
  int64_t top_ids[FUSELINE_MAX_TOP_TOKENS];
  float top_logprobs[FUSELINE_MAX_TOP_TOKENS];
} fuseline_token;

typedef struct fuseline_reply fuseline_reply;

/* Copies a request and returns at once. It runs on a thread of the session's own, whether or not
 * anyone reads it, in the same steps as the others. It gets the tokens that it would get alone.
 * Neither this nor the functions below take turns with the session's other calls, or heed
 * fuseline_interrupt. A reply keeps what it needs of its session. On failure, `*reply` is NULL. */
fuseline_status fuseline_submit(fuseline_session* session, const fuseline_request* request,
                                fuseline_reply** reply);

/* Takes up to `capacity` of the tokens that have arrived. With `wait`, it waits for one, so a count
 * of 0 is the end. After the last token of a request that has failed, this fails with the cause. */
fuseline_status fuseline_reply_read(fuseline_reply* reply, int32_t wait, fuseline_token* tokens,
                                    size_t capacity, size_t* count);

/* A file descriptor for poll, epoll or kqueue. It is readable while there is something to read,
 * and from the end on. The reply owns it. */
fuseline_status fuseline_reply_descriptor(fuseline_reply* reply, int* descriptor);

typedef int32_t fuseline_finish;
enum {
  FUSELINE_FINISH_NONE = 0, /* Until all has been read. */
  FUSELINE_FINISH_STOP = 1, /* Its last token is an end token. */
  FUSELINE_FINISH_LENGTH = 2,
  FUSELINE_FINISH_CANCELLED = 3,
  FUSELINE_FINISH_FAILED = 4
};

typedef struct fuseline_progress {
  fuseline_finish finish;
  int64_t prompt_tokens;
  int64_t cached_tokens; /* Those of them that its slot held. It is known by the first token. */
} fuseline_progress;

fuseline_status fuseline_reply_progress(fuseline_reply* reply, fuseline_progress* progress);

/* Frees its slot, drops what is unread, and wakes a thread that waits for it. NULL is ignored. */
void fuseline_reply_cancel(fuseline_reply* reply);

/* Cancels it, and waits until its constraint can no longer be called. NULL is ignored. */
void fuseline_reply_free(fuseline_reply* reply);

typedef struct fuseline_occupancy {
  int64_t slots;
  int64_t running;
  int64_t waiting;
} fuseline_occupancy;

fuseline_status fuseline_get_occupancy(fuseline_session* session, fuseline_occupancy* occupancy);

/* How many requests may wait for a slot, before fuseline_submit refuses. It starts at 256. */
fuseline_status fuseline_set_max_waiting(fuseline_session* session, int64_t count);

/* NOLINTEND(modernize-use-using) */
#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif

#endif /* FUSELINE_FUSELINE_H */
