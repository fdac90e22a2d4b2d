#include "daemon/front/shm/ring_decode.h"

#include <inttypes.h>
#include <string.h>

#include "daemon/front/json/document.h"
#include "daemon/table/arguments.h"
#include "daemon/table/search.h"

static bool check_target(const struct ring_target *target, struct error *error) {
    if ((target->flags & ~(uint64_t)(RING_HAS_MATRIX | RING_HAS_LABEL | RING_HAS_VERSION)) != 0)
        return error_set(error, STATUS_BAD_REQUEST, "the ring's target has unknown flags %#" PRIx64,
                         target->flags);
    if (target->matrix[MATRIX_NAME_MAX] != '\0' || target->label[MATRIX_LABEL_MAX] != '\0')
        return error_set(error, STATUS_BAD_REQUEST,
                         "a target's matrix and label have at most %d and %d bytes; pad them with zeros",
                         MATRIX_NAME_MAX, MATRIX_LABEL_MAX);
    return true;
}

static bool check_entry(const struct ring_entry *entry, struct error *error) {
    if ((entry->flags & ~(RING_NEW_TARGET | (entry->flags & RING_SEARCH ? RING_SEARCH | RING_FILTER : 0))) !=
        0)
        return error_set(error, STATUS_BAD_REQUEST, "the ring entry has unknown flags %#x", entry->flags);
    if (entry->dtype == DTYPE_NONE || entry->dtype > DTYPE_F32)
        return error_set(error, STATUS_BAD_REQUEST, "dtype must be 1 (f16), 2 (bf16) or 3 (f32), got %u",
                         entry->dtype);
    if (entry->out_dtype > DTYPE_F32)
        return error_set(error, STATUS_BAD_REQUEST,
                         "out_dtype must be 0 (the default), 1 (f16), 2 (bf16) or 3 (f32), got %u",
                         entry->out_dtype);
    if (entry->reduce >= REDUCE_COUNT)
        return error_set(error, STATUS_BAD_REQUEST, "reduce must be from 0 to %d, got %u", REDUCE_COUNT - 1,
                         entry->reduce);
    return true;
}

static bool place(const struct ring_entry *entry, const struct ring_scope *scope, const void *owner,
                  struct request *request, struct region *regions[2], struct error *error) {
    struct frame_range in = {entry->in_region, entry->in_offset, UINT64_MAX};
    struct frame_range out = {entry->out_region, entry->out_offset, entry->out_size};
    return region_place(scope->regions, owner, &in, &out, request, regions, error);
}

static bool decode_filter(const struct ring_entry *entry, const char shared_text[RING_TEXT_BYTES],
                          struct request *request, struct error *error) {
    if (!(entry->flags & RING_FILTER))
        return search_set_filter(request, NULL, error);
    char text[RING_TEXT_BYTES];
    memcpy(text, shared_text, sizeof text);
    /* Keeps the compiler from reading the shared bytes again in place of the copy. */
    atomic_signal_fence(memory_order_seq_cst);
    struct document document;
    bool ok = document_parse(&document, text, strnlen(text, sizeof text), false, error) &&
              arguments_check_names(document.root, "a filter", SEARCH_FILTER_FIELDS, error) &&
              (!document.integers_are_reals ||
               error_set(error, STATUS_BAD_REQUEST, "an integer in the filter does not fit 64 bits")) &&
              search_set_filter(request, document.root, error);
    document_release(&document);
    if (!ok && error->status == STATUS_BAD_FRAME)
        error->status = STATUS_BAD_REQUEST;
    return ok;
}

static bool validate(const struct ring_entry *entry, const struct gemm_call *call,
                     const struct catalog *catalog, uint64_t tensor_bytes, struct request *request,
                     struct error *error) {
    if (!(entry->flags & RING_SEARCH))
        return request_validate(call, catalog, tensor_bytes, request, error);
    if (call->label != NULL || call->has_version || call->reduce != REDUCE_NONE ||
        call->out_dtype != DTYPE_NONE)
        return error_set(error, STATUS_BAD_REQUEST, "a search has no label, version, reduce or out_dtype");
    return request_validate_search(call, catalog, tensor_bytes, request, error);
}

bool ring_decode(const struct ring_entry *entry, const struct ring_target *target,
                 const char text[RING_TEXT_BYTES], const struct ring_scope *scope, const void *owner,
                 struct request *request, struct region *regions[2], struct error *error) {
    /* Read after the entry, so that it holds every change whose reply the entry's sender has seen. */
    const struct catalog *catalog = registry_view_catalog(scope->view);
    if (!check_target(target, error) || !check_entry(entry, error)) {
        request_count_refusal(NULL, catalog, error->status);
        return false;
    }
    struct gemm_call call = {
        .matrix = target->flags & RING_HAS_MATRIX ? target->matrix : NULL,
        .label = target->flags & RING_HAS_LABEL ? target->label : NULL,
        .has_version = (target->flags & RING_HAS_VERSION) != 0,
        .version = target->version,
        .rows = entry->rows,
        .columns = entry->columns,
        .dtype = (enum dtype)entry->dtype,
        .out_dtype = (enum dtype)entry->out_dtype,
        .top_k = entry->top_k,
        .reduce = (enum reduce)entry->reduce,
        .timeout_us = entry->timeout_us,
    };
    if (validate(entry, &call, catalog, scope->tensor_bytes, request, error)) {
        if (place(entry, scope, owner, request, regions, error) &&
            (!(entry->flags & RING_SEARCH) || decode_filter(entry, text, request, error)))
            return true;
        matrix_release(request->matrix);
    }
    request_count_refusal(&call, catalog, error->status);
    return false;
}
