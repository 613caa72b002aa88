#include "flowexec/cc/hash_tables.h"
