/* The reloads that SIGHUP asks for. Signals that come during one, or during the start, make one more.
 * The caller owns it, and keeps it until the loader is idle. Loop thread only. */
#ifndef DAEMON_FRONT_SUPERVISION_RELOADER_H
#define DAEMON_FRONT_SUPERVISION_RELOADER_H

#include "daemon/front/service.h"

/* Starts as `{.service = service}`. */
struct reloader {
    struct service *service;
    struct load load;
    bool asked, running;
};

void reloader_ask(struct reloader *reloader);
/* The service has become ready: begins a reload that was asked for earlier. */
void reloader_catch_up(struct reloader *reloader);

#endif
