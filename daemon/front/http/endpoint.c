#include "daemon/front/http/endpoint.h"

#include <arpa/inet.h>
#include <errno.h>
#include <netdb.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>

#define BYTE_ORDER_MARK "\xef\xbb\xbf"
#define WHY_CLOSED                                                                                           \
    "products over HTTP need http.token_file, or http.open_to_local_users=true to serve every user of this " \
    "machine"

/* Splits HOST[:PORT] or [HOST][:PORT]. Returns the port's digits, which may be none, or NULL if malformed. */
static const char *split_authority(const char *text, char host[OPTION_TEXT_BYTES]) {
    bool bracketed = text[0] == '[';
    const char *start = text + bracketed;
    size_t length = strcspn(start, bracketed ? "]" : ":");
    if (length == 0 || length >= OPTION_TEXT_BYTES || (bracketed && start[length] != ']'))
        return NULL;
    memcpy(host, start, length);
    host[length] = '\0';
    const char *rest = start + length + bracketed;
    if (*rest == '\0')
        return rest;
    return *rest == ':' && rest[1 + strspn(rest + 1, "0123456789")] == '\0' ? rest + 1 : NULL;
}

static bool is_loopback_v4(const struct in_addr *address) {
    return ntohl(address->s_addr) >> 24 == IN_LOOPBACKNET;
}

static bool is_loopback(const struct sockaddr_storage *address) {
    if (address->ss_family == AF_INET)
        return is_loopback_v4(&((const struct sockaddr_in *)address)->sin_addr);
    return IN6_IS_ADDR_LOOPBACK(&((const struct sockaddr_in6 *)address)->sin6_addr);
}

static bool resolve(struct endpoint *endpoint, const char *listen, struct error *error) {
    const char *port = split_authority(listen, endpoint->host);
    if (port == NULL || *port == '\0' || strtoul(port, NULL, 10) > UINT16_MAX)
        return error_set(error, STATUS_BAD_REQUEST,
                         "http.listen must be HOST:PORT, like 127.0.0.1:8642, 0.0.0.0:8642 or [::1]:8642, "
                         "got \"%s\"",
                         listen);
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV};
    struct addrinfo *found = NULL;
    int failure = getaddrinfo(endpoint->host, port, &hints, &found);
    if (failure != 0)
        return error_set(error, STATUS_BAD_REQUEST,
                         "http.listen: cannot resolve \"%s\": %s; give an address of this machine",
                         endpoint->host, gai_strerror(failure));
    /* For a name with both kinds of address, as "localhost" has, IPv4 is the one that all clients try. */
    const struct addrinfo *chosen = found;
    for (const struct addrinfo *each = found->ai_next; each != NULL; each = each->ai_next)
        if (each->ai_family == AF_INET && chosen->ai_family != AF_INET)
            chosen = each;
    memcpy(&endpoint->address, chosen->ai_addr, chosen->ai_addrlen);
    endpoint->address_bytes = chosen->ai_addrlen;
    endpoint->loopback = is_loopback(&endpoint->address);
    freeaddrinfo(found);
    return true;
}

/* `text` is the file's `bytes`, and a NUL. Editors add a byte order mark and line ends, so those go. */
static bool take_token(struct endpoint *endpoint, const char *text, size_t bytes) {
    const char *token = text;
    if (strncmp(token, BYTE_ORDER_MARK, strlen(BYTE_ORDER_MARK)) == 0)
        token += strlen(BYTE_ORDER_MARK);
    token += strspn(token, " \t\r\n");
    size_t length = 0;
    while (token[length] > ' ' && token[length] <= '~')
        length++;
    const char *end = token + length + strspn(token + length, " \t\r\n");
    if (length == 0 || length > ENDPOINT_TOKEN_MAX || end != text + bytes)
        return false;
    memcpy(endpoint->token, token, length);
    return true;
}

static bool read_token(struct endpoint *endpoint, const char *path, struct error *error) {
    FILE *file = fopen(path, "re");
    if (file == NULL)
        return error_set(error, STATUS_BAD_REQUEST, "http.token_file: cannot open %s: %s", path,
                         strerror(errno));
    char text[2 * ENDPOINT_TOKEN_MAX] = {0};
    size_t bytes = fread(text, 1, sizeof text - 1, file);
    int failure = ferror(file) ? errno : 0;
    struct stat status;
    bool public = fstat(fileno(file), &status) == 0 && (status.st_mode & S_IROTH) != 0;
    (void)fclose(file);
    if (failure != 0)
        return error_set(error, STATUS_BAD_REQUEST, "http.token_file: cannot read %s: %s", path,
                         strerror(failure));
    if (!take_token(endpoint, text, bytes))
        return error_set(error, STATUS_BAD_REQUEST,
                         "http.token_file: %s must hold one word of 1 to %d ASCII characters, saved as "
                         "UTF-8; `openssl rand -hex 32` makes one",
                         path, ENDPOINT_TOKEN_MAX);
    if (public)
        log_line(LEVEL_WARNING, "http.token_file: every user may read %s; `chmod o-r` it", path);
    return true;
}

bool endpoint_configure(struct endpoint *endpoint, const struct options *options, struct error *error) {
    *endpoint = (struct endpoint){0};
    if (!resolve(endpoint, options->http.listen, error))
        return false;
    if (options->http.token_file[0] != '\0')
        return read_token(endpoint, options->http.token_file, error);
    if (options->http.table_writes)
        return error_set(error, STATUS_BAD_REQUEST,
                         "http.table_writes needs a bearer token; set http.token_file");
    if (options->http.infer && !endpoint->loopback)
        return error_set(error, STATUS_BAD_REQUEST,
                         "http.infer on %s, which is not a loopback address, needs a bearer token; set "
                         "http.token_file, or listen on 127.0.0.1",
                         options->http.listen);
    if (options->http.infer && !options->http.open_to_local_users)
        log_line(LEVEL_WARNING, "http.infer is set, but " WHY_CLOSED);
    return true;
}

bool endpoint_check_products(const struct endpoint *endpoint, const struct options *options,
                             struct error *error) {
    if (!options->http.infer)
        return error_set(error, STATUS_FORBIDDEN, "inference over HTTP is off; set the option http.infer");
    return endpoint->token[0] != '\0' || options->http.open_to_local_users ||
           error_set(error, STATUS_FORBIDDEN, WHY_CLOSED);
}

static bool names_this_machine(const struct endpoint *endpoint, const char *authority) {
    char host[OPTION_TEXT_BYTES];
    struct in_addr v4;
    struct in6_addr v6;
    if (split_authority(authority, host) == NULL)
        return false;
    return strcasecmp(host, "localhost") == 0 || strcasecmp(host, endpoint->host) == 0 ||
           (inet_pton(AF_INET, host, &v4) == 1 && is_loopback_v4(&v4)) ||
           (inet_pton(AF_INET6, host, &v6) == 1 && IN6_IS_ADDR_LOOPBACK(&v6));
}

bool endpoint_check_origin(const struct endpoint *endpoint, const char *host, const char *origin,
                           struct error *error) {
    /* A page can point its own name at 127.0.0.1, and the Host is then all that gives it away. Elsewhere any
     * name may be ours, and it is the token that a page lacks. */
    if (endpoint->loopback && host != NULL && !names_this_machine(endpoint, host))
        return error_set(
            error, STATUS_FORBIDDEN,
            "on a loopback address the Host must be localhost or such an address, got \"%.200s\"", host);
    const size_t scheme = strlen("http://");
    if (origin == NULL ||
        (host != NULL && strncmp(origin, "http://", scheme) == 0 && strcasecmp(origin + scheme, host) == 0))
        return true;
    return error_set(error, STATUS_FORBIDDEN,
                     "requests from web pages are refused, and this one has the Origin \"%.200s\"", origin);
}

/* Takes the same time wherever the two differ. */
static bool token_matches(const char token[ENDPOINT_TOKEN_MAX + 1], const char *given) {
    char padded[ENDPOINT_TOKEN_MAX + 1] = {0};
    memcpy(padded, given, strnlen(given, sizeof padded));
    volatile unsigned char difference = 0;
    for (size_t i = 0; i < sizeof padded; i++)
        difference |= (unsigned char)(padded[i] ^ token[i]);
    return difference == 0;
}

bool endpoint_check_token(const struct endpoint *endpoint, const char *authorization, struct error *error) {
    if (endpoint->token[0] == '\0')
        return true;
    const size_t scheme = strlen("Bearer ");
    if (authorization == NULL || strncasecmp(authorization, "Bearer ", scheme) != 0)
        return error_set(error, STATUS_FORBIDDEN,
                         "this daemon wants the header \"Authorization: Bearer TOKEN\", with the token from "
                         "its http.token_file");
    const char *given = authorization + scheme;
    if (!token_matches(endpoint->token, given + strspn(given, " ")))
        return error_set(error, STATUS_FORBIDDEN, "the bearer token is not the one in http.token_file");
    return true;
}
