; runner.c for the object targets, for which no C compiler is installed. machines.py fills in the capitals.

@memory = internal global [$MEMORY x i8] zeroinitializer, align $PAGE
@code = internal constant $SYSTEM_CALL, section ".text.system_call", align 4
@entry = internal global ptr @code

define internal $WORD @system_call($WORD %number, $WORD %first, $WORD %second, $WORD %third) nounwind {
  %code = load volatile ptr, ptr @entry
  %result = call $WORD %code($WORD %first, $WORD %second, $WORD %third, $WORD %number)
  ret $WORD %result
}

define internal void @transfer($WORD %number, $WORD %file, ptr %start, i32 %length) nounwind {
entry:
  %end = getelementptr i8, ptr %start, i32 %length
  %last = ptrtoint ptr %end to $WORD
  %first = ptrtoint ptr %start to $WORD
  br label %more
more:
  %at = phi $WORD [%first, %entry], [%next, %move]
  %left = sub $WORD %last, %at
  %finished = icmp eq $WORD %left, 0
  br i1 %finished, label %done, label %move
move:
  %count = call $WORD @system_call($WORD %number, $WORD %file, $WORD %at, $WORD %left)
  %next = add $WORD %at, %count
  %moved = icmp sgt $WORD %count, 0
  br i1 %moved, label %more, label %closed
closed:
  call $WORD @system_call($WORD $EXIT, $WORD 0, $WORD 0, $WORD 0)
  unreachable
done:
  ret void
}

define internal ptr @argument(ptr %request, i32 %position) nounwind {
  %field = getelementptr [3 x i32], ptr %request, i32 %position
  %offset = load i32, ptr %field
  %pointer = getelementptr [$PAGE x i8], ptr @memory, i32 1, i32 %offset
  %absent = icmp slt i32 %offset, 0
  %result = select i1 %absent, ptr null, ptr %pointer
  ret ptr %result
}

define internal void @serve() nounwind {
entry:
  %request = alloca [15 x i32]
  call void @transfer($WORD $READ, $WORD 0, ptr %request, i32 60)
  %words = load <3 x i32>, ptr %request, align 4
  %index = extractelement <3 x i32> %words, i32 0
  %start = extractelement <3 x i32> %words, i32 1
  %length = extractelement <3 x i32> %words, i32 2
  %block = getelementptr [$PAGE x i8], ptr @memory, i32 1, i32 %start
  call void @transfer($WORD $READ, $WORD 0, ptr %block, i32 %length)
  %first = call ptr @argument(ptr %request, i32 1)
  %second = call ptr @argument(ptr %request, i32 2)
  %third = call ptr @argument(ptr %request, i32 3)
  %fourth = call ptr @argument(ptr %request, i32 4)
  %slot = getelementptr ptr, ptr @functions, i32 %index
  %function = load ptr, ptr %slot
  %stack = call ptr @llvm.stacksave.p0()
  %bottom = getelementptr i8, ptr %stack, i32 -$STACK
  br label %paint
paint:
  %painted = phi i32 [0, %entry], [%painted.next, %paint]
  %byte = getelementptr i8, ptr %bottom, i32 %painted
  store volatile i8 $PAINT, ptr %byte
  %painted.next = add i32 %painted, 1
  %unfinished = icmp slt i32 %painted.next, $STACK
  br i1 %unfinished, label %paint, label %run
run:
  %status = call i32 %function(ptr %first, ptr %second, ptr %third, ptr %fourth)
  br label %scan
scan:
  %clean = phi i32 [0, %run], [%clean.next, %scan]
  %seen = getelementptr i8, ptr %bottom, i32 %clean
  %found = load volatile i8, ptr %seen
  %clean.next = add i32 %clean, 1
  %untouched = icmp eq i8 %found, $PAINT
  br i1 %untouched, label %scan, label %reply
reply:
  %depth = sub i32 $STACK, %clean
  %depth.field = getelementptr i32, ptr %request, i32 1
  store i32 %status, ptr %request
  store i32 %depth, ptr %depth.field
  call void @transfer($WORD $WRITE, $WORD 1, ptr %request, i32 8)
  call void @transfer($WORD $WRITE, $WORD 1, ptr %block, i32 %length)
  ret void
}

define void @_start() nounwind "stackrealign" {
entry:
  %below = ptrtoint ptr @memory to $WORD
  %end = add $WORD %below, $MEMORY
  %above = sub $WORD %end, $PAGE
  %lower = call $WORD @system_call($WORD $PROTECT, $WORD %below, $WORD $PAGE, $WORD 0)
  %upper = call $WORD @system_call($WORD $PROTECT, $WORD %above, $WORD $PAGE, $WORD 0)
  %errors = or $WORD %lower, %upper
  %guarded = icmp eq $WORD %errors, 0
  br i1 %guarded, label %again, label %failed
again:
  call void @serve()
  br label %again
failed:
  call $WORD @system_call($WORD $EXIT, $WORD 1, $WORD 0, $WORD 0)
  unreachable
}
