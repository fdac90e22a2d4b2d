; In a recent LLVM's dialect, with fast-math flags: x · v[1] + v[0] + steps[n % 4], negated from column 8 on.
target triple = "nvptx64-nvidia-cuda"

%struct.table = type { i32, [4 x float] }

@steps = internal addrspace(4) constant %struct.table { i32 4, [4 x float] [float 1.0, float 2.0, float 4.0, float 8.0] }, align 4

define dso_local noundef nofpclass(nan) float @matmuld_epilogue(float noundef %0, i32 noundef range(i32 0, 1073741824) %1, ptr noundef readonly captures(none) %2) local_unnamed_addr #0 {
  %4 = getelementptr inbounds nuw i8, ptr %2, i64 4
  %5 = load float, ptr %4, align 4, !tbaa !0
  %6 = load float, ptr %2, align 4, !tbaa !0
  %7 = tail call float @llvm.fmuladd.f32(float %0, float %5, float %6)
  %8 = and i32 %1, 3
  %9 = zext nneg i32 %8 to i64
  %10 = getelementptr inbounds %struct.table, ptr addrspacecast (ptr addrspace(4) @steps to ptr), i64 0, i32 1, i64 %9
  %11 = load float, ptr %10, align 4
  %12 = fadd fast float %7, %11
  %13 = freeze i32 %1
  %14 = icmp samesign ult i32 %13, 8
  br i1 %14, label %17, label %15

15:
  %16 = fneg contract float %12
  br label %17

17:
  %18 = phi float [ %12, %3 ], [ %16, %15 ]
  ret float %18
}

declare float @llvm.fmuladd.f32(float, float, float) #0

attributes #0 = { mustprogress nofree nosync willreturn memory(argmem: read) "unsafe-fp-math"="true" }

!0 = !{!1, !1, i64 0}
!1 = !{!"float"}
