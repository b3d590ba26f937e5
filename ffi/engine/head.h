/* The head: the one file that is ever replaced, and so the point at which a commit happens. */
#ifndef EV_HEAD_H
#define EV_HEAD_H

#include "base.h"

/* Make `head` own an encoded copy of all that `draft` points to. */
ev_status ev_head_encode(const ev_head *draft, ev_head *head);
/* Atomically and durably replace the folder's head. After an error, either may be the one. */
ev_status ev_head_write(const char *folder, const ev_head *head);
/* The kept version of that number (0: the newest), or NULL. */
const ev_version *ev_head_find(const ev_head *head, uint64_t number);
ev_status ev_head_lacks(const char *folder, uint64_t number);
/* The epoch of the newest version, or 0. */
uint64_t ev_head_epoch(const ev_head *head);

#endif
