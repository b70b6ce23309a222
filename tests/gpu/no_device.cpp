// Autograd asks a tensor's backend for its device and stream. Without a GPU there is no CUDA backend to ask, so this
// registers one with a single device and stream, which runs nothing.
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

namespace at {

static const Device ONLY_DEVICE(kCUDA, 0);
static const Stream ONLY_STREAM(Stream::DEFAULT, ONLY_DEVICE);

struct SingleDevice : c10::impl::NoOpDeviceGuardImpl<kCUDA> {
    Device getDevice() const override { return ONLY_DEVICE; }
    Device exchangeDevice(Device) const override { return ONLY_DEVICE; }
    Stream getStream(Device) const noexcept override { return ONLY_STREAM; }
    Stream getDefaultStream(Device) const override { return ONLY_STREAM; }
    Stream exchangeStream(Stream) const noexcept override { return ONLY_STREAM; }
    void record(void **, const Stream &, const DeviceIndex, const EventFlag) const override {}
    void block(void *, const Stream &) const override {}
};
C10_REGISTER_GUARD_IMPL(CUDA, SingleDevice);

// A CUDA build of torch replaces it as it is imported.
extern "C" void register_again() { c10::impl::DeviceGuardImplRegistrar(kCUDA, new SingleDevice); }

struct CudaIsBuilt : CUDAHooksInterface {
    explicit CudaIsBuilt(CUDAHooksArgs) {}
    void init() const override {}
    bool isBuilt() const override { return true; }
    long versionRuntimeCuDNN() const override { return 0; }
    bool hasPrimaryContext(DeviceIndex) const override { return false; }
};
C10_REGISTER_CLASS_WITH_PRIORITY(CUDAHooksRegistry, CUDAHooks, c10::REGISTRY_PREFERRED, CudaIsBuilt)

}  // namespace at
