#include "flowexec/cc/all.h"
