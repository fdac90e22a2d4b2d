#include "daemon/backend/targets.h"

#include <string.h>

enum { NUMBER_MIN = 10, NUMBER_DIGITS_MAX = 9, QUOTED_BYTES_MAX = 400 };

static const char separators[] = ",; \t\r\n";

struct target {
    bool ptx; /* compute_, not sm_ */
    unsigned number;
    char suffix; /* 'a', 'f' or 0 */
};

enum answer { ANSWER_NO, ANSWER_YES, ANSWER_UNDECIDABLE };

/* For each `f` target, the other devices that run it. */
static const struct family {
    unsigned target, others[2];
} families[] = {{100, {103, 107}}, {103, {107}}, {107, {0}}, {110, {0}}, {120, {121}}, {121, {0}}};

const char *targets_built(void) {
    return MATMULD_BUILT_TARGETS;
}

static bool skip_prefix(const char **text, const char *prefix) {
    size_t length = strlen(prefix);
    if (strncmp(*text, prefix, length) != 0)
        return false;
    *text += length;
    return true;
}

/* `end` is at a separator or the end of the string. */
static bool parse_target(const char *text, const char *end, struct target *target) {
    *target = (struct target){.ptx = skip_prefix(&text, "compute_")};
    if (!target->ptx && !skip_prefix(&text, "sm_"))
        return false;
    size_t digits = strspn(text, "0123456789");
    if (digits > NUMBER_DIGITS_MAX || *text == '0')
        return false;
    for (; digits > 0; digits--)
        target->number = target->number * 10 + (unsigned)(*text++ - '0');
    if (*text == 'a' || *text == 'f')
        target->suffix = *text++;
    return text == end && target->number >= NUMBER_MIN;
}

static enum answer family_runs_on(unsigned target, unsigned device) {
    for (size_t i = 0; i < COUNT_OF(families); i++) {
        if (families[i].target == target)
            return families[i].others[0] == device || families[i].others[1] == device ? ANSWER_YES
                                                                                      : ANSWER_NO;
    }
    return ANSWER_UNDECIDABLE;
}

static enum answer runs_on(const struct target *target, unsigned device) {
    if (target->number == device)
        return ANSWER_YES;
    if (target->suffix == 'f')
        return family_runs_on(target->number, device);
    if (target->suffix == 'a' || device < target->number)
        return ANSWER_NO;
    return target->ptx || device / 10 == target->number / 10 ? ANSWER_YES : ANSWER_NO;
}

/* The precision with which to print one target, or a list, so that the rest of a message still fits. */
static int quoted_bytes(size_t bytes) {
    return bytes < QUOTED_BYTES_MAX ? (int)bytes : QUOTED_BYTES_MAX;
}

static int word_bytes(const char *word) {
    return quoted_bytes(strcspn(word, separators));
}

/* Notes the last target that gave each answer. A malformed one is an error, whatever the others say. */
static bool ask_targets(const char *targets, unsigned device, const char *deciders[], struct error *why) {
    const char *word = targets + strspn(targets, separators);
    while (*word) {
        const char *end = word + strcspn(word, separators);
        struct target target;
        if (!parse_target(word, end, &target))
            return error_set(why, STATUS_BAD_REQUEST,
                             "a target must be sm_ or compute_, a number from %d up, and an optional a or f "
                             "(like sm_90a), got \"%.*s\"",
                             NUMBER_MIN, word_bytes(word), word);
        deciders[runs_on(&target, device)] = word;
        word = end + strspn(end, separators);
    }
    return true;
}

enum targets_verdict targets_judge(const char *device, const char *targets, struct error *why) {
    struct target parsed;
    if (!parse_target(device, device + strlen(device), &parsed) || parsed.ptx || parsed.suffix) {
        error_set(why, STATUS_BAD_REQUEST,
                  "a device must be sm_ and a number from %d up (like sm_90), got \"%.*s\"", NUMBER_MIN,
                  QUOTED_BYTES_MAX, device);
        return TARGETS_ERROR;
    }
    const char *deciders[ANSWER_UNDECIDABLE + 1] = {0};
    if (!ask_targets(targets, parsed.number, deciders, why))
        return TARGETS_ERROR;

    const char *yes = deciders[ANSWER_YES], *undecidable = deciders[ANSWER_UNDECIDABLE];
    if (yes) {
        error_set(why, STATUS_OK, "%s is supported by the target %.*s", device, word_bytes(yes), yes);
        return TARGETS_SUPPORTED;
    }
    if (undecidable) {
        error_set(why, STATUS_BAD_REQUEST,
                  "cannot tell whether %s runs %.*s, whose family is unknown, and no other of the targets "
                  "(%.*s) supports it; rebuild with %s in MATMULD_CUDA_TARGETS",
                  device, word_bytes(undecidable), undecidable, QUOTED_BYTES_MAX, targets, device);
        return TARGETS_ERROR;
    }
    error_set(why, STATUS_BAD_REQUEST,
              "%s is not supported by the built targets (%.*s); rebuild with %s in MATMULD_CUDA_TARGETS "
              "(the kernels need sm_80 or later), or use --backend cpu",
              device, QUOTED_BYTES_MAX, deciders[ANSWER_NO] ? targets : "none", device);
    return TARGETS_UNSUPPORTED;
}
