/* JSON as editors save it: UTF-8, UTF-16 or UTF-32, with or without a byte order mark. Any thread. */
#ifndef DAEMON_SUPPORT_JSON_TEXT_H
#define DAEMON_SUPPORT_JSON_TEXT_H

#include <jansson.h>

#include "proto/status.h"

/* Gives one JSON object, which the caller releases. A mistake is reported with its line and its remedy. */
MUST_CHECK bool json_text_parse(const void *bytes, size_t size, json_t **object, struct error *error);

/* For messages: "a list", "text", ... */
const char *json_text_kind(const json_t *value);

#endif
