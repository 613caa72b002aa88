#include "flowexec/cc/parsing.h"
