"""Fine-tuning a detector: Faster R-CNN on PASCAL VOC, and Mask R-CNN on COCO."""
