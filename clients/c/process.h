/* Notices forks without a system call on every request. Any thread. */
#ifndef CLIENTS_C_PROCESS_H
#define CLIENTS_C_PROCESS_H

/* Starts counting; later calls do nothing. */
void process_watch_forks(void);

/* Differs between a process and its children. */
unsigned process_generation(void);
/* Grows whenever this process forks. */
unsigned process_forks(void);

#endif
