"""scripts/kernel_report.py reads what cuobjdump prints."""

from kernel_report import parse, short_name

RESOURCES = """
Resource usage:
 Common:
  GLOBAL:0
 Function wide:
  REG:40 STACK:0 SHARED:1152 LOCAL:0 CONSTANT[0]:592 TEXTURE:0 SURFACE:0 SAMPLER:0
 Function tight:
  REG:255 STACK:16 SHARED:0 LOCAL:0 CONSTANT[0]:592 TEXTURE:0 SURFACE:0 SAMPLER:0
"""
CODE = """
		Function : wide
        /*0000*/                   LDC R1, c[0x0][0x28] ;             /* 0x00000a00ff017b82 */
        /*0010*/                   LDG.E.128 R4, desc[UR4][R2.64] ;   /* 0x0000000402047981 */
        /*0020*/              @!P0 LDG.E.U16 R8, desc[UR4][R2.64] ;   /* 0x0000000402047981 */
        /*0030*/                   LD.E R9, desc[UR4][R2.64] ;        /* 0x0000000402047981 */
        /*0040*/                   LDS.64 R10, [R3] ;                 /* 0x0000000402047981 */
        /*10050*/              @P1 LDGSTS.E.BYPASS.128 [R3], [R2.64] ; /* 0x0000000402047981 */
		Function : tight
        /*0000*/                   STL.64 [R1], R2 ;                  /* 0x0000000201007387 */
        /*0010*/                   LDL R2, [R1] ;                     /* 0x0000000001027983 */
"""


def test_loads_are_counted_by_width_and_local_memory_is_a_spill():
    kernels = parse(RESOURCES, CODE)
    wide, tight = kernels["wide"], kernels["tight"]
    assert (wide.registers, wide.shared, wide.loads, wide.spills()) == (40, 1152, {16: 2, 2: 1, 4: 1}, False)
    assert (tight.stack, tight.local_accesses, tight.spills()) == (16, 2, True)


def test_a_kernel_goes_by_the_name_of_its_struct():
    assert short_name("_ZN7moraine4cuda5entryINS0_12_GLOBAL__N_110ProjectFewILi4EEEEEvT_") == "ProjectFew<4>"
