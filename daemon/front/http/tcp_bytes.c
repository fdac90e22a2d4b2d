#include "daemon/front/http/tcp_bytes.h"

#include <linux/tcp.h>
#include <netinet/in.h>

struct tcp_bytes tcp_bytes_of(int fd) {
    struct tcp_info info = {0};
    getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info});
    return (struct tcp_bytes){info.tcpi_bytes_acked, info.tcpi_bytes_received};
}
