// A finding of one of the checks in .clang-tidy.
extern int* pointer;
int* pointer = 0;
