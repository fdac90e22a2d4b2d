#include "daemon/front/supervision/reloader.h"

#include "daemon/support/systemd.h"

static void on_reloaded(struct load *load) {
    struct reloader *reloader = CONTAINER_OF(load, struct reloader, load);
    reloader->running = false;
    reloader_catch_up(reloader);
}

void reloader_catch_up(struct reloader *reloader) {
    if (!reloader->asked || reloader->running || reloader->service->status != HEALTH_READY)
        return;
    reloader->asked = false;
    reloader->running = true;
    systemd_report(SYSTEMD_RELOADING, "reloading");
    reloader->load = (struct load){.kind = LOAD_RELOAD, .done = on_reloaded};
    loader_load(reloader->service->loader, &reloader->load);
}

void reloader_ask(struct reloader *reloader) {
    reloader->asked = true;
    reloader_catch_up(reloader);
}
