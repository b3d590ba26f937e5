/* CRC32C (Castagnoli), in hardware where there is any. */
#ifndef EV_CRC_H
#define EV_CRC_H

#include "base.h"

uint32_t ev_crc(const void *data, size_t bytes);
/* The CRC of an id's 8 bytes followed by its record. */
uint32_t ev_crc_record(int64_t id, const void *record, size_t bytes);

#endif
