#pragma once

int nvtxRangePushA(const char* label);
int nvtxRangePop();
