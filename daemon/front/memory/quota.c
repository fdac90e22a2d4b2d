#include "daemon/front/memory/quota.h"

#include <stdlib.h>

#include "proto/attributes.h"

struct user *quota_user(struct quota *quota, uid_t uid) {
    for (struct list_node *node = quota->users.first; node != NULL; node = node->next) {
        struct user *user = CONTAINER_OF(node, struct user, in_quota);
        if (user->uid == uid) {
            user->references++;
            return user;
        }
    }
    struct user *user = malloc(sizeof *user);
    if (user == NULL)
        return NULL;
    *user = (struct user){.quota = quota, .uid = uid, .references = 1};
    list_append(&quota->users, &user->in_quota);
    return user;
}

void quota_release_user(struct user *user) {
    if (--user->references > 0)
        return;
    list_remove(&user->quota->users, &user->in_quota);
    free(user);
}
