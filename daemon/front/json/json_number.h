/* One f32 value in JSON, where those that are not finite are "NaN", "Infinity" and "-Infinity". Any thread.
 */
#ifndef DAEMON_FRONT_JSON_JSON_NUMBER_H
#define DAEMON_FRONT_JSON_JSON_NUMBER_H

#include <jansson.h>

#include "proto/status.h"

enum { JSON_NUMBER_BYTES = 26 }; /* room for the longest, and a NUL */

/* Fails with STATUS_BAD_REQUEST for any other kind of value, and for a number that overflows f32. */
MUST_CHECK bool json_number_read(const json_t *json, float *value, struct error *error);

/* Writes text that gives back exactly `value`, read as f32 or as f64. Returns its length. */
size_t json_number_write(float value, char text[JSON_NUMBER_BYTES]);

#endif
