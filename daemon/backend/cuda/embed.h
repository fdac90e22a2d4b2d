/* Embeds a fatbin that the build has made, from `name_image` to `name_image_end`. */
#ifndef DAEMON_BACKEND_CUDA_EMBED_H
#define DAEMON_BACKEND_CUDA_EMBED_H

#define EMBED(name)                                                                                          \
    __asm__(".pushsection .rodata\n.balign 16\n" #name "_image:\n.incbin \"" FATBIN_FOLDER "/" #name         \
            ".fatbin\"\n" #name "_image_end:\n.popsection");                                                 \
    extern const char name##_image[] __attribute__((visibility("hidden")));                                  \
    extern const char name##_image_end[] __attribute__((visibility("hidden")))

#endif
