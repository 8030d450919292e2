// How an 8-bit result is stored. Its formula has saturated it, so it is a whole number within range.
// Adding 1.5 × 2²³ leaves such a number in a float's lowest bits.
DEVICE unsigned as_level(float x) { return __float_as_uint(x + 12582912.f); }

DEVICE void narrow(unsigned char& to, float x) { to = as_level(x); }
DEVICE void narrow(signed char& to, float x) { to = as_level(x); }

DEVICE void store_pair(unsigned char* to, float x, float y) { *(unsigned short*)to = __byte_perm(as_level(x), as_level(y), 0x40); }
DEVICE void store_pair(signed char* to, float x, float y) { store_pair((unsigned char*)to, x, y); }
