/* The header is C, its layouts never change, and NULL gets an error and no crash. */
#include <stdio.h>
#include <string.h>

#include "fuseline/fuseline.h"

_Static_assert(sizeof(fuseline_tensor) == 40 && offsetof(fuseline_tensor, shape) == 24, "");
_Static_assert(sizeof(fuseline_port) == 40 && offsetof(fuseline_port, min_shape) == 24, "");
_Static_assert(sizeof(fuseline_method) == 40 && offsetof(fuseline_method, outputs) == 24, "");
_Static_assert(sizeof(fuseline_fallback_call) == 64 && sizeof(fuseline_fallback) == 24, "");
_Static_assert(sizeof(fuseline_sampling) == 24 && offsetof(fuseline_sampling, top_k) == 8, "");
_Static_assert(sizeof(fuseline_request) == 88 && offsetof(fuseline_request, logprobs) == 72, "");
_Static_assert(sizeof(fuseline_token) == 256 && offsetof(fuseline_token, top_ids) == 16, "");
_Static_assert(sizeof(fuseline_constraint) == 24 && sizeof(fuseline_progress) == 24, "");

#define CHECK(holds) \
  if (!(holds)) return printf("line %d: %s\n", __LINE__, fuseline_last_error()), 1
#define FAILS(status, words, call) \
  CHECK((call) == FUSELINE_##status && strstr(fuseline_last_error(), words))

static const char* give_up(void* context, const fuseline_fallback_call* call) {
  return call->input_count == 1 && strcmp(call->kwargs, "{}") == 0 ? context : NULL;
}

int main(void) {
  const char* path = FUSELINE_FILES "/fallbacks.fuse";
  const fuseline_fallback fallbacks[] = {{"demo.scale.default", give_up, "not today"},
                                         {"demo.reverse.default", give_up, NULL},
                                         {"no function", NULL, NULL}};
  fuseline_program* program = (fuseline_program*)path;
  fuseline_session* session = NULL;
  CHECK(*fuseline_last_error() == 0);
  FAILS(BAD_ARGUMENT, "'path' is NULL", fuseline_load(NULL, NULL, NULL, 0, &program));
  CHECK(!program);
  FAILS(BAD_ARGUMENT, "'program' is NULL", fuseline_load(path, NULL, NULL, 0, NULL));
  FAILS(BAD_ARGUMENT, "'fallbacks' is NULL", fuseline_load(path, NULL, NULL, 2, &program));
  FAILS(BAD_ARGUMENT, "function' is NULL", fuseline_load(path, NULL, fallbacks, 3, &program));
  FAILS(BAD_ARGUMENT, "'data' is NULL", fuseline_load_memory(NULL, 99, NULL, NULL, 0, &program));
  FAILS(BAD_ARGUMENT, "'program' is NULL", fuseline_session_create(NULL, &session));
  FAILS(BAD_ARGUMENT, "'session' is NULL", fuseline_reset(NULL));
  FAILS(BAD_ARGUMENT, "'session' is NULL", fuseline_seed(NULL, 1));
  FAILS(BAD_ARGUMENT, "'session' is NULL", fuseline_get_state(NULL, NULL, 0, NULL));
  FAILS(BAD_ARGUMENT, "'session' is NULL", fuseline_set_state(NULL, NULL, 0, NULL));
  CHECK(!fuseline_states(NULL, NULL));
  CHECK(!fuseline_tokenizer(NULL, NULL) && !fuseline_token_bytes(NULL, 0, NULL));
  const fuseline_request request = {0};
  fuseline_reply* reply = (fuseline_reply*)path;
  fuseline_token token;
  size_t count = 1;
  FAILS(BAD_ARGUMENT, "'session' is NULL", fuseline_submit(NULL, &request, &reply));
  FAILS(BAD_ARGUMENT, "'reply' is NULL", fuseline_reply_read(reply, 1, &token, 1, &count));
  CHECK(!reply && count == 0);
  FAILS(BAD_ARGUMENT, "'reply' is NULL", fuseline_reply_progress(NULL, NULL));
  FAILS(BAD_ARGUMENT, "is NULL", fuseline_reply_descriptor(NULL, NULL));
  FAILS(BAD_ARGUMENT, "'session' is NULL", fuseline_get_occupancy(NULL, NULL));
  FAILS(BAD_ARGUMENT, "'session' is NULL", fuseline_set_max_waiting(NULL, 1));
  fuseline_reply_cancel(NULL);
  fuseline_reply_free(NULL);
  fuseline_interrupt(NULL);
  fuseline_program_free(NULL);
  fuseline_session_free(NULL);

  CHECK(fuseline_load(path, NULL, fallbacks, 2, &program) == FUSELINE_OK);
  CHECK(fuseline_session_create(program, &session) == FUSELINE_OK);
  fuseline_program_free(program); /* The session outlives it. */

  float table[8] = {0}, result[4];
  int64_t ids[4] = {0};
  const int64_t eight = 8, four = 4;
  const fuseline_tensor inputs[] = {{table, FUSELINE_FLOAT32, 0, 1, &eight, NULL},
                                    {ids, FUSELINE_INT64, 0, 1, &four, NULL}};
  const fuseline_tensor output = {result, FUSELINE_FLOAT32, 0, 1, &four, NULL};
  FAILS(BAD_ARGUMENT, "'inputs' is NULL", fuseline_run(session, 0, NULL, 2, &output, 1, NULL));
  FAILS(FAILED, "failed: not today", fuseline_run(session, 0, inputs, 2, &output, 1, NULL));
  fuseline_session_free(session);
  return 0;
}
