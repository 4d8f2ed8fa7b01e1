// Compiles one HLSL kernel with the d3dcompiler_47.dll beside this program, with the flags that wgpu gives it.

#include <d3dcompiler.h>
#include <stdio.h>
#include <windows.h>

typedef HRESULT(WINAPI *CompileFromFile)(LPCWSTR, const D3D_SHADER_MACRO *, ID3DInclude *, LPCSTR, LPCSTR, UINT, UINT,
                                         ID3DBlob **, ID3DBlob **);

int wmain(int count, wchar_t **arguments) {
    if (count != 2) {
        fputs("usage: compile.exe FILE\n", stderr);
        return 2;
    }
    HMODULE library = LoadLibraryW(L"d3dcompiler_47.dll");
    CompileFromFile compile = library ? (CompileFromFile)GetProcAddress(library, "D3DCompileFromFile") : NULL;
    if (!compile) {
        fputs("cannot load d3dcompiler_47.dll\n", stderr);
        return 2;
    }
    ID3DBlob *code = NULL;
    ID3DBlob *messages = NULL;
    UINT flags = D3DCOMPILE_ENABLE_STRICTNESS;
    HRESULT result = compile(arguments[1], NULL, NULL, "main_kernel", "cs_5_1", flags, 0, &code, &messages);
    if (messages) {
        fputs(messages->lpVtbl->GetBufferPointer(messages), stderr);
    }
    return FAILED(result);
}
