// Small maps that follow each other, in one launch of one work-group. Each is map.cl as a function, with numbered names.

$parts

typedef struct { $shapes } Shapes;
typedef struct { $calls } Calls;

// A barrier orders the memory within one group, so each map sees what those before it stored.
#define MAP(n, arguments) \
    for (uint group = 0; group * shapes.of##n.piece < shapes.of##n.rows; group++) \
        run_##n arguments; \
    barrier(CLK_GLOBAL_MEM_FENCE);

kernel __attribute__((reqd_work_group_size($group, 1, 1))) void run(const Shapes shapes, const Calls calls, $parameters) {
    $maps
}
